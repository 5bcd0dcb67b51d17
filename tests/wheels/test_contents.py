"""What the wheels contain, and what they ask of the system."""

import re
import zipfile

import pytest

from harness import ROOT, assert_succeeded, run_command

WHEELS = sorted(ROOT.glob("dist/roundel-*.whl"))
AUDITWHEEL = ROOT / "build/manylinux/python-3.12/bin/auditwheel"


@pytest.fixture(scope="module", params=WHEELS, ids=lambda wheel: wheel.name.split("-")[2])
def wheel(request):
    return request.param


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def output_of(*command):
    result = run_command(command)
    assert_succeeded(result)
    return result.stdout


def binaries_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    binaries = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    assert folder / "roundel/lib/libroundel.so" in binaries
    return binaries


def test_auditwheel_accepts_it(wheel):
    assert wheel.name.endswith("manylinux_2_28_x86_64.whl")
    verdict = " ".join(output_of(AUDITWHEEL, "show", wheel).split())
    found = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', verdict)
    assert found and int(found[1]) <= 28, verdict


def test_it_has_every_module(unpacked):
    for name in ["cuda", "graph", "loopback", "mpi", "mpich", "tensorflow", "verbs"]:
        assert (unpacked / f"roundel/lib/libroundel_{name}.so").is_file()


def test_it_has_the_licence_of_what_it_contains(unpacked):
    (licenses,) = unpacked.glob("*.dist-info/licenses")
    names = "cli11 cuda dlpack fmt highway hwloc libsodium libstdc++ nanobind nlohmann rdma spdlog"
    for name in names.split():
        assert any(path.is_file() for path in licenses.glob(f"{name}*/**/*")), name
    assert (licenses / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_no_library_is_sought_in_the_builds_folders(unpacked):
    for binary in binaries_in(unpacked):
        for path in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", output_of("readelf", "-d", binary)):
            assert all(folder.startswith("$ORIGIN") for folder in path.split(":")), binary


def test_static_libraries_export_nothing(unpacked):
    """Or they could take the place of the copies in PyTorch, TensorFlow or MPI."""
    foreign = re.compile(r" \w (hwloc_|sodium_|crypto_|randombytes|cuda[A-Z]|ibv_|hwy::|spdlog::)")
    for binary in binaries_in(unpacked):
        exported = output_of("nm", "--dynamic", "--demangle", "--defined-only", binary).splitlines()
        assert [line for line in exported if foreign.search(line)] == [], binary


def test_it_shares_the_systems_cpp_runtime(unpacked):
    """With a copy of its own, it would not see the process's exceptions or terminate handler."""
    imported = output_of("nm", "-DC", "--undefined-only", unpacked / "roundel/lib/libroundel.so")
    for name in [
        "__cxa_throw",
        "__cxa_get_globals",
        "std::get_terminate()",
        "std::locale::locale()",
    ]:
        assert f" U {name}@" in imported


def test_its_hwloc_lists_pci_devices(unpacked):
    """That is optional in hwloc, and without it no rank would find its nearest NIC."""
    assert b"/sys/bus/pci/devices/\0" in (unpacked / "roundel/lib/libroundel.so").read_bytes()
