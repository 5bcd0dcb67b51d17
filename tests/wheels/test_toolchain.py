"""The wheels' compilers need none from the system, which the release workflow's image lacks."""

import pytest

from harness import ROOT, run_command


@pytest.mark.parametrize("cuda", [12, 13])
def test_nvcc_tells_cmake_where_cuda_is_without_the_systems_compiler(cuda):
    if not (ROOT / f"build/manylinux/cuda-{cuda}").exists():
        pytest.skip(f"`./dev wheel --cuda {cuda}` fetches that CUDA")
    commands = f"""
    source scripts/setup.sh && source scripts/manylinux.sh && use_manylinux {cuda}
    PATH=/nowhere "$CUDACXX" -v __cmake_determine_cuda
    """
    assert "#$ TOP=" in run_command(["bash", "-c", commands], cwd=ROOT).stderr
