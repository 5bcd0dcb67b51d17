"""--check-build, in the layout that scripts know from horovodrun."""

from importlib.util import find_spec

from roundel import _core


def report() -> str:
    built = {backend.name for backend in _core.backends() if backend.built}
    has_mpi = not built.isdisjoint({"mpi", "mpich"})
    has_torch = find_spec("torch") is not None
    either = {"MPI": has_mpi, "Gloo": True}
    sections = {
        "Frameworks": {"TensorFlow": False, "PyTorch": has_torch, "MXNet": False},
        "Controllers": either,
        "Tensor Operations": {"NCCL": "cuda" in built, "DDL": False, "CCL": False, **either},
    }
    lines = [f"Roundel v{_core.version()}:"]
    for title, features in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if has else ' '}] {name}" for name, has in features.items()]
    lines += ["", "Gloo stands for a launch without MPI. `roundel info` shows what works here."]
    return "\n".join(lines)
