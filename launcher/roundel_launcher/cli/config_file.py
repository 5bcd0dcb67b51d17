"""Reads the YAML file of --config-file."""

from collections.abc import Iterator

import yaml

from roundel_launcher.cli.horovod_options import NO, OPTIONS, YES, Option
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import log, read_text, suggestion

KEYS = {option.key: option for option in OPTIONS}
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def read(path: str) -> dict[str, str]:
    """The HOROVOD_ variables that it sets. As in Horovod, an unknown key is no error."""
    variables = {}
    for key, value in _entries(path):
        if (option := KEYS.get(key)) is None:
            log(f"warning: {path}: {key[:80]!r} is unknown, and ignored{_suggestion(key)}")
        elif value is not None:
            variables[option.variable] = _converted(option, value, f"{path}: {key}")
    return variables


def _entries(path: str) -> Iterator[tuple[str, object]]:
    for section, content in _items(_load(path), path):
        if section not in SECTIONS:
            yield section, content
            continue
        for key, value in _items(content, f"{path}: {section}"):
            yield f"{section}.{key}", value


def _load(path: str) -> object:
    try:
        return yaml.safe_load(read_text(path, "configuration file"))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LaunchError(f"{path}{line}: this is not YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise LaunchError(f"{path} is not YAML in UTF-8: {cause}") from None


def _items(mapping: object, where: str) -> list[tuple[str, object]]:
    if not mapping:
        return []
    if not isinstance(mapping, dict):
        raise LaunchError(f"{where} must hold lines of `key: value`, with a space after the colon")
    return [(str(key).strip().lower().replace("-", "_"), value) for key, value in mapping.items()]


def _converted(option: Option, value: object, where: str) -> str:
    if isinstance(value, list | dict | set) or "\0" in (text := str(value)):
        raise LaunchError(f"{where} must be a single word or number")
    if option.is_switch and text.strip().lower() not in NO + YES:
        log(f"warning: {where} is {text[:40]!r}, which counts as true; write true or false")
    try:
        return option.convert(text)
    except ValueError as error:
        raise LaunchError(f"{where} is {text[:40]!r}, but it {error}") from None


def _suggestion(key: str) -> str:
    last = key.rpartition(".")[2]
    misplaced = [known for known in KEYS if known.endswith(f".{last}")]
    if len(misplaced) == 1:
        return f"; did you mean {misplaced[0]}?"
    return suggestion(key, [*KEYS, *SECTIONS])
