"""What argparse lacks for a command that has many flags, and another program after them."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.text import suggestion

# A parser, or one of its groups.
Flags = argparse._ActionsContainer
Value = TypeVar("Value")


class Show(argparse.Action):
    """Prints what `const()` gives and exits, whatever else the command line lacks."""

    def __init__(self, option_strings: Sequence[str], dest: str, **fields: Any) -> None:
        super().__init__(option_strings, dest, nargs=0, default=argparse.SUPPRESS, **fields)

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(self.const(), flush=True)
        parser.exit()


def checked(convert: Callable[[str], Value]) -> Callable[[str], Value]:
    """Wrap a flag's converter, so that the user sees the text of its ValueError."""

    def call(text: str) -> Value:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return call


def fold_help(parser: argparse.ArgumentParser, groups: Sequence[argparse._ArgumentGroup]) -> None:
    """Leave only a line about each of these groups in --help, and their flags to --help-all."""
    texts = {action: action.help for group in groups for action in group._group_actions}

    def unfolded() -> str:
        for action, text in texts.items():
            action.help = text
        return parser.format_help().rstrip()

    for action in texts:
        action.help = argparse.SUPPRESS
    parser.add_argument("--help-all", action=Show, const=unfolded, help="explain every flag")


def mark_program(
    words: Sequence[str], parser: argparse.ArgumentParser, shortenable: Sequence[str]
) -> list[str]:
    """Put "--" before the program, since argparse would see flags in its arguments.

    A flag that is among `shortenable` may be cut short, as long as no other of them starts so.
    """
    actions = parser._option_string_actions
    marked, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        word = rest.pop(0)
        if rest and (joined := f"{word}={rest[0].lower()}") in actions:
            word, rest = joined, rest[1:]
        if word in actions or (word[:2] in actions and not _matches(word, shortenable)):
            flag, attached = word, ""  # With -p2222, the value is part of it.
        else:
            start, equals, value = word.partition("=")
            flag, attached = _completed(start, actions, shortenable), equals + value
        count = 0 if attached or flag not in actions else _value_count(actions[flag])
        values, rest = rest[:count], rest[count:]
        if flag.endswith("-args") and values:  # They start with a dash.
            attached = "=" + values.pop()
        marked += [flag + attached, *values]
    return marked + ["--"] * (bool(rest) and rest[0] != "--") + rest


def _value_count(action: argparse.Action) -> int:
    return action.nargs if isinstance(action.nargs, int) else 1


def _matches(word: str, shortenable: Sequence[str]) -> list[str]:
    return [flag for flag in shortenable if flag.startswith(word.partition("=")[0])]


def _completed(start: str, actions: dict[str, argparse.Action], shortenable: Sequence[str]) -> str:
    if start in actions:
        return start
    matches = _matches(start, shortenable)
    if len({actions[flag] for flag in matches}) == 1:
        return matches[0]
    hint = f"; it could be {' or '.join(matches[:6])}" if matches else suggestion(start, actions)
    raise LaunchError(f"there is no flag {start}{hint}")


def flags_of(group: argparse._ArgumentGroup) -> list[str]:
    return [flag for action in group._group_actions for flag in action.option_strings]
