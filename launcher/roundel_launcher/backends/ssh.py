"""Starts an agent on another host, over ssh."""

from roundel_launcher.agent.messages import Disconnected
from roundel_launcher.backends.base import BackendOptions, Channel
from roundel_launcher.backends.shell import ShellChannel
from roundel_launcher.common.hosts import Host

# Nobody could answer a prompt, and a host that falls silent must not hold the job for ever.
SSH_OPTIONS = "BatchMode=yes ConnectTimeout=15 ServerAliveInterval=15 ServerAliveCountMax=4"
SSH_FAILED = 255


def accepts(host: Host) -> bool:
    return True


def start(host: Host, options: BackendOptions) -> Channel:
    words = ["ssh", "-T", *(f"-o{option}" for option in SSH_OPTIONS.split())]
    values = {"-p": host.port or options.ssh_port, "-i": options.ssh_identity_file, "-l": host.user}
    for flag, value in values.items():
        words += [flag, str(value)] if value else []
    return SshChannel([*words, "--", host.name, "exec /bin/sh"])


class SshChannel(ShellChannel):
    def _start_failure(self) -> Disconnected:
        if self._exit_status() != SSH_FAILED:
            return super()._start_failure()
        text = f"ssh failed ({self._last_error()}); it must work without a prompt"
        return Disconnected(text, 2, "ssh", self._stderr_text())
