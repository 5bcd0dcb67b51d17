"""Prints docs/settings.md from the core's settings table."""

from roundel import _core

HEAD = """\
# Settings

<!-- Made by: python -m roundel_launcher.settings_page > docs/settings.md -->

Settings are environment variables, read by each `init`. `roundel run` also takes those that it
does not set itself as flags (`--fusion-bytes 8M`), and C++ takes them in `Config::settings`.
`roundel info` shows their current values.

Case does not matter in choices and units, K, M and G are powers of 1024, and an empty value means
the default. A bad value is an error that names the variable and its range. So is a difference
between ranks in a setting that they must share, such as the transport or an algorithm.

A setting whose variable is not set takes its value from [Horovod's](horovodrun.md), if that is.
Rank 0 warns of a variable that looks misspelt, and so does `roundel info`.

| Variable | Default | Accepts | Meaning | Horovod's |
|---|---|---|---|---|"""


def main() -> None:
    print(HEAD)
    for setting in _core.settings():
        default = f"`{setting.default_value}`" if setting.default_value else "none"
        theirs = [f"`{v.name}`" for v in _core.horovod_variables() if v.setting == setting.name]
        cells = [f"`{setting.name}`", default, setting.accepts, setting.help, ", ".join(theirs)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
