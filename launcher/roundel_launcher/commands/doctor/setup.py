"""Judges the settings, and each host's software and limits."""

import os
from collections.abc import Iterator, Mapping

from roundel import __version__, _core
from roundel_launcher.agent.facts import Facts
from roundel_launcher.agent.probe import allowed_ports
from roundel_launcher.commands.doctor import access
from roundel_launcher.commands.doctor.findings import (
    Check,
    Finding,
    Severity,
    differences,
    error,
    named,
    split_advice,
    usual,
    warning,
)
from roundel_launcher.commands.doctor.session import Loss

MIB = 1 << 20
MIN_SHM = 512 * MIB
# Shared memory is a sparse file with 4 GiB of addresses for each of about a million channels.
MIN_FILE_SIZE = 1 << 53
MIN_OPEN_FILES = 1024
# A rank has up to four sockets to each other rank, and its program needs files too.
FILES_PER_RANK, SPARE_FILES = 4, 256
RAISE_LIMIT = "in /etc/security/limits.conf, sshd's unit or Docker's --ulimit"
CORRECT_SETTING = "correct or unset it; `roundel run --help` lists what each setting accepts"


def drop_bad_settings() -> list[Finding]:
    """Take them out of this process's environment, so that the other checks can still run."""
    findings = [
        Finding(Severity.WARNING, (), *split_advice(text, CORRECT_SETTING))
        for text in _core.environment_warnings()
    ]
    for setting in _core.settings():
        if setting.problem:
            findings.append(Finding(Severity.ERROR, (), setting.problem, CORRECT_SETTING))
            unset(setting.name)
    return findings


def unset(setting: str) -> None:
    aliases = [other.name for other in _core.horovod_variables() if other.setting == setting]
    for name in (setting, *aliases):
        os.environ.pop(name, None)


def check_settings(
    own: list[Finding], facts: Mapping[str, Facts], ranks: Mapping[str, int]
) -> Check:
    findings = list(own)
    first, end = allowed_ports()
    for at, (host, found) in enumerate(facts.items()):
        fix = "correct or unset it in that host's login files"
        findings += [error(host, problem, fix) for problem in found.setting_problems]
        needed = ranks[host] + (at == 0)  # The first host has the rendezvous.
        if first and len(facts) > 1 and end - first < needed:
            problem = f"ROUNDEL_PORTS is too narrow: a job may need {needed} ports there"
            findings.append(warning(host, problem, "widen it"))
    return Check("settings", "all valid", findings)


def check_software(facts: Mapping[str, Facts], losses: Mapping[str, Loss]) -> Check:
    findings = [
        access.explain(host, loss) for host, loss in losses.items() if access.is_about_roundel(loss)
    ]
    for host, found in facts.items():
        if found.directory_problem:
            fix = "start from a directory that every host has, or mount this one there"
            findings.append(error(host, found.directory_problem, fix))
    summary = [f"Roundel {__version__}"]
    for what in ("Python", "NumPy", "torch"):
        versions = {host: getattr(found, what.lower()) for host, found in facts.items()}
        findings += differences(what, versions, "install the same version on every host")
        if version := usual(versions.values()):
            summary.append(f"{what} {version}")
    return Check("software", ", ".join(summary), findings)


def check_mpi(facts: Mapping[str, Facts], wanted: str) -> Check:
    """`wanted` is the MPI through which the launcher would start the job."""
    fix = "install the same MPI, at the same path, on every host, or use `roundel run --no-mpi`"
    problem = f"the launcher would use {wanted}, but its mpirun or library is missing"
    findings = [error(host, problem, fix) for host in facts if facts[host].mpi_launcher != wanted]
    libraries = {host: f.mpi_library for host, f in facts.items() if f.mpi_launcher == wanted}
    findings += differences("MPI", libraries, fix)
    return Check("mpi", usual(libraries.values()), findings)


def check_limits(facts: Mapping[str, Facts], ranks: Mapping[str, int]) -> Check:
    size = sum(ranks.values())
    findings = [f for host, found in facts.items() for f in _limit_findings(host, found, size)]
    aliases: dict[str, list[str]] = {}
    for host, found in facts.items():
        aliases.setdefault(found.identity or host, []).append(host)
    for names in aliases.values():
        if len(names) > 1:
            problem = f"{named(names)} are one host, so their slots add up"
            findings.append(Finding(Severity.WARNING, (), problem, "list each host by one name"))
    free = min(found.shm_free for found in facts.values())
    return Check("limits", f"enough files, and {size_text(free)} free in /dev/shm", findings)


def size_text(size: int) -> str:
    shift, unit = (30, "GiB") if size >> 30 else (20, "MiB") if size >> 20 else (10, "KiB")
    return f"{round(size / (1 << shift), 1):g} {unit}"


def _limit_findings(host: str, facts: Facts, size: int) -> Iterator[Finding]:
    if (limit := facts.file_size_limit) is not None and limit < MIN_FILE_SIZE:
        problem = f"files are limited to {size_text(limit)}, but shared memory is a far larger one"
        yield error(host, problem, f"lift `ulimit -f`, {RAISE_LIMIT}")
    needed = max(MIN_OPEN_FILES, SPARE_FILES + FILES_PER_RANK * size)
    if (limit := facts.open_file_limit) is not None and limit < needed:
        problem = f"a process may open {limit} files, and a rank of this job may need {needed}"
        yield warning(host, problem, f"raise `ulimit -n`, {RAISE_LIMIT}")
    if facts.shm_free >= MIN_SHM:
        return
    if not facts.shm_size:
        state, fix = "is missing or read-only", "mount a tmpfs there, with mode 1777"
    elif facts.shm_size < MIN_SHM:
        state = f"holds only {size_text(facts.shm_size)}"
        fix = "`mount -o remount,size=50% /dev/shm`, or Docker's --shm-size=8g"
    else:
        state = f"has less than {size_text(MIN_SHM)} free"
        fix = "delete what earlier jobs have left there"
    yield warning(host, f"/dev/shm {state}; MPI, NCCL and data loaders need room there", fix)
