"""The wheel with this machine's MPI, compiler and frameworks, none of which it was built with."""

import importlib.util
import socket
import sys

import pytest

from harness import HYDRA, ROOT, ROUNDEL, assert_succeeded, run_command, run_script
from reports import PROGRAM, check_job


@pytest.mark.parametrize(
    ("launcher", "library"),
    [
        (["mpirun", "--allow-run-as-root", "--oversubscribe"], "libmpi.so.40"),
        ([HYDRA], "libmpich.so.12"),
    ],
    ids=["open-mpi", "mpich"],
)
def test_the_systems_mpi(launcher, library):
    result = run_command([*launcher, "-n", 2, *PROGRAM], env={"ROUNDEL_TRANSPORT": "mpi"})
    for report in check_job(result, [socket.gethostname()] * 2, mpi=True):
        assert any(path.startswith("/usr/") and library in path for path in report["libraries"])


@pytest.mark.parametrize("first", ["torch", "roundel._core"])
def test_pytorch_through_the_alias(first):
    source = f"""
    import {first}
    import torch, horovod.torch as hvd
    hvd.init()
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    model(torch.tensor([hvd.rank() + 1.0])).backward()
    optimizer.step()
    try:
        torch.zeros(2) + torch.zeros(3)  # A C++ exception, whose message is made by a stream.
    except RuntimeError as error:
        print("gradient", model.weight.grad.item(), "and", error)
    """
    result = run_script(2, source)
    assert_succeeded(result)
    assert result.stdout.count("gradient 1.5 and The size of tensor a (2)") == 2


@pytest.mark.parametrize(
    ("framework", "compiled"),
    [
        ("tensorflow", "tensorflow.function(mean)"),
        ("tensorflow", "tensorflow.function(mean, jit_compile=True)"),
        ("jax", "jax.jit(mean)"),
    ],
    ids=["tensorflow", "tensorflow-xla", "jax"],
)
def test_a_compiled_function(framework, compiled):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"`./dev test-frameworks` installs {framework}")
    source = f"""
    import {framework}, numpy as np, roundel.{framework} as rd
    rd.init()
    mean = lambda x: rd.allreduce(x, name="mean")
    print("mean", np.asarray({compiled}(np.float32([rd.rank() + 1]))))
    """
    result = run_script(2, source, env={"JAX_PLATFORMS": "cpu"})
    assert_succeeded(result)
    assert result.stdout.count("mean [1.5]") == 2


def test_exceptions_reach_a_cpp_program(tmp_path):
    prefix = run_command([*ROUNDEL, "info", "--cmake-prefix"]).stdout.strip()
    assert prefix.startswith(sys.prefix)
    program = tmp_path / "exceptions"
    command = ["g++", "-std=c++20", ROOT / "tests/wheels/exceptions.cc", "-o", program]
    command += [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lroundel"]
    assert_succeeded(run_command(command))
    result = run_command([*ROUNDEL, "run", "-np", 2, program])
    assert_succeeded(result)
    assert result.stdout.count("caught a mismatch, with 1 in flight and then 0") == 2
