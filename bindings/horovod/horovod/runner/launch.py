"""`python -m horovod.runner.launch` is `horovodrun`."""

from roundel_launcher.cli import horovodrun as run_commandline

__all__ = ["run_commandline"]

if __name__ == "__main__":
    raise SystemExit(run_commandline())
