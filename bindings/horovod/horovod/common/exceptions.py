"""The exceptions that Horovod's programs catch."""

from roundel import RoundelInternalError

HorovodInternalError = RoundelInternalError


class HostsUpdatedInterrupt(RuntimeError):
    """The hosts of an elastic job have changed. `skip_sync` says that none was added."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Roundel never raises it, since one build serves every release of PyTorch."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"built for {name} {installed_version}, but found {version}", name=name)
        self.version = version
        self.installed_version = installed_version
