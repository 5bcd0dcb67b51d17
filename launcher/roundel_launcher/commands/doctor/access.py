"""Says why a host could not be examined: ssh, its login, or its Roundel."""

import re
import sys
from collections.abc import Mapping

from roundel import __version__
from roundel_launcher.commands.doctor.findings import Check, Finding, error, note, split_advice
from roundel_launcher.commands.doctor.session import LOGGING_IN, Loss
from roundel_launcher.common.text import counted

# What OpenSSH prints, what that means, and the fix. The first that matches counts.
SSH_FAILURES = (
    (
        "Could not resolve hostname",
        "the name is unknown",
        "correct its spelling, or add it to DNS, /etc/hosts or ~/.ssh/config",
    ),
    (
        "Connection refused",
        "the connection to sshd is refused",
        "start sshd there, or give its port with -p",
    ),
    (
        "No route to host|Network is unreachable|timed out",
        "ssh cannot reach it",
        "check that it is up, that its interface is up, and that no firewall drops ssh",
    ),
    (
        "IDENTIFICATION HAS CHANGED",
        "its host key is not the one in known_hosts",
        "if it was reinstalled, run `ssh-keygen -R HOST`, and log in once to accept the new key",
    ),
    (
        "Host key verification failed",
        "its host key is not in known_hosts",
        "log in once with `ssh HOST`, and accept the key",
    ),
    (
        "UNPROTECTED PRIVATE KEY",
        "ssh ignores your key, since others can read its file",
        "run `chmod 600` on the key",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "it accepts none of your keys",
        "run `ssh-copy-id HOST`, name a key with -i, or `ssh-add` one that has a passphrase",
    ),
)
INSTALL = f"install Roundel {__version__} there, for a Python at {sys.executable}"


def check_access(count: int, losses: Mapping[str, Loss], logins: Mapping[str, str]) -> Check:
    findings = [explain(host, loss) for host, loss in losses.items() if not is_about_roundel(loss)]
    fix = "let the shell's start-up files print only on a terminal; it breaks scp and rsync"
    printed = {host: text[:60] for host, text in logins.items() if host not in losses}
    findings += [note(host, f"the login prints {text!r}", fix) for host, text in printed.items()]
    return Check("ssh", f"{counted(count, 'host')} reached", findings)


def is_about_roundel(loss: Loss) -> bool:
    """Whether the login worked, and what failed came after it."""
    return loss.error.cause in ("start", "version") or loss.step != LOGGING_IN


def explain(host: str, loss: Loss) -> Finding:
    cause, text = loss.error.cause, loss.error.text
    if cause == "spawn":
        return error(host, text, "install OpenSSH's client; for many hosts, raise `ulimit -n` here")
    if cause == "version":
        return error(host, text, INSTALL)
    if cause == "start":
        return error(host, text.rpartition("; ")[0], INSTALL)
    if cause == "ssh":
        for pattern, problem, fix in SSH_FAILURES:
            if re.search(pattern, loss.error.stderr):
                return error(host, problem, fix)
        return error(host, split_advice(text, "")[0], "see why with `ssh -v HOST true`")
    if loss.step == LOGGING_IN:
        fix = (
            "if `ssh -v HOST true` hangs too, look there for a start-up file that waits or a "
            "stuck home directory; if the host is only slow, raise --timeout"
        )
    else:
        fix = "run `roundel info` there, and look in `dmesg` for a stuck driver or file system"
    # The doctor's limit is --timeout, and not the flag that the text names.
    return error(host, f"{text.removesuffix(' (--start-timeout)')} while {loss.step}", fix)
