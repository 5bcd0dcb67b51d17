"""How `./dev wheel` and `./dev test-wheels` fail. No test here fetches or compiles anything."""

import shutil

import pytest

from harness import ROOT, assert_succeeded, run_command

pytestmark = pytest.mark.skipif(
    not (ROOT / "dev").exists(), reason="the tests were copied without the repository"
)


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "checkout/scripts")
    return tmp_path / "checkout"


def shell(checkout, commands):
    """Run commands among the functions of `dev`, of which those that install do nothing."""
    prelude = """
    set -euo pipefail
    for name in setup manylinux package; do source scripts/$name.sh; done
    need_packages() { :; }
    need_conda_packages() { :; }
    install_group() { :; }
    """
    return run_command(["bash", "-c", prelude + commands], cwd=checkout)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_a_path_with_a_space_is_refused_at_once(checkout):
    checkout = checkout.rename(checkout.with_name("my checkout"))
    result = shell(checkout, "build_wheels dist")
    assert result.returncode != 0
    assert "whose path has a space" in result.stderr
    assert not (checkout / "build").exists()


def test_a_static_library_that_does_not_build_shows_why(checkout):
    commands = """
    mkdir -p $MANYLINUX
    build_static_libraries() { mkdir $1; echo "configure: error: no luck"; false; echo went on; }
    need_static_libraries $MANYLINUX/static
    """
    result = shell(checkout, commands)
    assert result.returncode != 0
    assert "configure: error: no luck" in result.stderr
    assert "went on" not in result.stderr
    assert not (checkout / "build/manylinux/static/recipe").exists()


@pytest.mark.parametrize(
    ("compiler", "expected"),
    [
        ("touch $2/roundel-2.whl", ["roundel-2.tar.gz", "roundel-2.whl"]),
        ("false", ["roundel-1.whl"]),
    ],
    ids=["success", "failure"],
)
def test_only_a_whole_build_replaces_the_last(checkout, compiler, expected):
    write(checkout / "dist/roundel-1.whl")
    tools = checkout / "build/manylinux/python-3.12/bin"
    sdist = 'folder=${*: -2:1}; mkdir -p "$folder"; tar -czf "$folder/roundel-2.tar.gz" scripts'
    write(tools / "python", f"#!/bin/bash\n{sdist}").chmod(0o755)
    write(tools / "pip", "#!/bin/bash").chmod(0o755)
    commands = f"""
    use_manylinux() {{ :; }}
    collect_licenses() {{ :; }}
    build_one_wheel() {{ {compiler}; }}
    build_wheels dist
    """
    shell(checkout, commands)
    assert sorted(path.name for path in (checkout / "dist").iterdir()) == expected


def test_licences_outlast_micromambas_cache(checkout, tmp_path):
    cached = tmp_path / "cache/dlpack-0.8-h0_3"
    write(cached / "info/licenses/LICENSE", "Apache")
    record = f'{{"extracted_package_dir": "{cached}"}}'
    write(checkout / "env/conda-meta/dlpack-0.8-h0_3.json", record)
    assert_succeeded(shell(checkout, "keep_licenses env dlpack"))
    shutil.rmtree(cached)
    assert_succeeded(shell(checkout, "keep_licenses env dlpack"))
    assert (checkout / "env/kept-licenses/dlpack-0.8/LICENSE").read_text() == "Apache"


@pytest.mark.parametrize(
    ("tags", "pythons"),
    [("cp310-cp310", "3.10"), ("cp311-cp311", "3.11"), ("cp312-abi3", "3.12 3.14")],
)
def test_the_pythons_that_a_wheel_serves(checkout, tags, pythons):
    write(checkout / f"dist/roundel-0.1.0-{tags}-manylinux_2_28_x86_64.whl")
    commands = "for v in 3.10 3.11 3.12 3.14; do ! has_wheel_for $v || echo $v; done"
    assert shell(checkout, commands).stdout.split() == pythons.split()


def test_the_tests_name_the_wheel_that_they_lack(checkout):
    write(checkout / "dist/roundel-0.1.0-cp312-abi3-manylinux_2_28_x86_64.whl")
    write(checkout / ".venv/bin/python", "#!/bin/sh\necho 3.11").chmod(0o755)
    result = shell(checkout, "require_wheel_for_venv")
    assert result.returncode != 0
    assert "Python 3.11, and dist/ has no wheel for it" in result.stderr
