"""The wheels on the oldest system that they support, with nothing on it but Python and a shell.

It has glibc 2.28 and GCC 7's libstdc++, and no compiler, MPI, network or checkout.
"""

import os
import re
import shutil

import pytest

from harness import ROOT, assert_succeeded, run_command

MANYLINUX = ROOT / "build/manylinux"
SYSROOT = MANYLINUX / "sysroot/x86_64-conda-linux-gnu/sysroot"
PYTHONS = os.environ.get("WHEEL_PYTHONS", "").split()

JOB = """
import os, numpy as np, roundel.numpy as rd
rd.init()
total = rd.allreduce(np.full(1_000_000, rd.rank() + 1.0), op=rd.Sum)
assert (total == 3).all()
try:
    rd.allreduce(np.zeros(1 + rd.rank()), name="unequal")
except Exception as error:
    print("caught:", error)
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libstdc++" in line}
print("rank", rd.rank(), "on", os.confstr("CS_GNU_LIBC_VERSION"), *runtimes)
"""
LAUNCH = 'roundel run -np 2 python -c "$0"'


def make_root(root, version):
    for folder in ["bin", "etc", "home", "wheels"]:
        (root / folder).mkdir()
    shutil.copytree(SYSROOT / "lib64", root / "lib64")
    for name in ["libstdc++.so.6", "libgcc_s.so.1"]:
        shutil.copy(MANYLINUX / "oldest-runtime/lib" / name, root / "lib64")
    shutil.copy("/bin/busybox", root / "bin/sh")
    (root / "etc/hosts").write_text("127.0.0.1 localhost empty\n")
    (root / "etc/passwd").write_text("user:x:1000:1000::/home:/bin/sh\n")
    # Without the newer C++ runtime and the packages that are beside conda-forge's Python.
    extras = shutil.ignore_patterns("libstdc++*", "libgcc_s*", "site-packages", "include", "share")
    shutil.copytree(MANYLINUX / f"python-{version}", root / "python", symlinks=True, ignore=extras)
    # NumPy expects it of every manylinux system.
    shutil.copy(root / "python/lib/libz.so.1", root / "lib64")

    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(5, 29)]
    pip = [MANYLINUX / f"python-{version}/bin/pip", "download", "--only-binary=:all:", *platforms]
    abi = f"cp{version.replace('.', '')}"
    (wheel,) = list(ROOT.glob(f"dist/roundel-*-{abi}-{abi}-*")) or ROOT.glob("dist/*-abi3-*")
    wheels = [wheel, *ROOT.glob("dist/horovod-*.whl")]
    assert_succeeded(run_command([*pip, "--dest", root / "wheels", *wheels], timeout=240))


@pytest.fixture(scope="module", params=PYTHONS)
def run(request, tmp_path_factory):
    """Return a function that runs a command in that system, where the wheels are installed."""
    root = tmp_path_factory.mktemp("root")
    make_root(root, request.param)
    sandbox = ["bwrap", "--unshare-all", "--die-with-parent", "--uid", 1000, "--hostname", "empty"]
    sandbox += ["--bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    sandbox += ["--ro-bind", "/sys", "/sys", "--chdir", "/home", "--clearenv"]
    sandbox += ["--setenv", "PATH", "/venv/bin:/bin", "--setenv", "HOME", "/home"]

    def run_inside(*command):
        return run_command([*sandbox, *command])

    assert_succeeded(run_inside("/python/bin/python", "-m", "venv", "/venv"))
    install = ["pip", "install", "--no-index", "--find-links", "/wheels", "roundel", "horovod"]
    assert_succeeded(run_inside(*install))
    yield run_inside
    shutil.rmtree(root)


def check_job(result):
    assert_succeeded(result)
    for rank in (0, 1):
        assert f"rank {rank} on glibc 2.28 /lib64/libstdc++.so.6\n" in result.stdout
    assert len(re.findall(r"caught: .*'unequal'", result.stdout)) == 2


def test_info_says_what_is_missing(run):
    result = run("roundel", "info")
    assert_succeeded(result)
    for line in [
        r"shm +on",
        r"tcp +on",
        r"mpi +off +cannot load Open MPI; install it",
        r"mpich +off +neither libmpi.so.12 nor libmpich.so.12 was found",
        r"verbs +off +cannot load libibverbs; install rdma-core",
        r"cuda +off .*driver",
    ]:
        assert re.search(line, result.stdout), result.stdout


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_job(run, transport):
    check_job(run("sh", "-c", f"ROUNDEL_TRANSPORT={transport} {LAUNCH}", JOB))


def test_the_alias(run):
    check_job(run("horovodrun", "-np", 2, "python", "-c", "import horovod" + JOB))


def test_the_benchmark_program(run):
    assert_succeeded(run("roundel", "run", "-np", 2, "roundel-bench", "-e", "4K"))


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("roundel run -np 2 --mpi python", "MPI was asked for, but the path has no mpirun"),
        (f"ROUNDEL_TRANSPORT=mpi {LAUNCH}", "this job was started without MPI"),
        ('OMPI_COMM_WORLD_SIZE=2 python -c "$0"', "cannot load Open MPI; install it"),
    ],
    ids=["flag", "setting", "mpirun"],
)
def test_asking_for_mpi(run, command, complaint):
    result = run("sh", "-c", command, JOB)
    assert result.returncode != 0
    assert complaint in result.stderr
