"""Reads the runtime's table of settings."""

from roundel import _core


def text(name: str) -> str:
    """Return the setting's value in this process, or its default."""
    (setting,) = (each for each in _core.settings() if each.name == name)
    if setting.problem:
        raise ValueError(setting.problem)
    return setting.value


def seconds(name: str) -> float:
    return float(text(name).rstrip("sS"))
