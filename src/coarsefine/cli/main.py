"""The entry point: picks the command, and turns errors into messages and exit statuses."""

import sys
import warnings
from importlib import import_module
from typing import Any

from coarsefine import __version__
from coarsefine.cli.options import COMMANDS
from coarsefine.errors import CoarsefineError, CoarsefineWarning, check_choice


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"coarsefine {__version__}" if name == "--version" else _overview())
        return 0
    try:
        check_choice("The command", name, COMMANDS)
        from coarsefine.cli.parsing import parse

        arguments = parse(name, rest)
        with warnings.catch_warnings():
            warnings.simplefilter("always", CoarsefineWarning)
            warnings.showwarning = _show_warning
            import_module(f"coarsefine.cli.{name}").run(*arguments)
    except CoarsefineError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resumable = name in ("train", "compare")
        advice = " Add --resume to go on from what was last saved." if resumable else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return 130
    return 0


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _overview() -> str:
    lines = [f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        [
            "usage: coarsefine COMMAND [options]\n",
            "Train a PyTorch CNN coarse-to-fine: the same quality in a fraction of the time.\n",
            *lines,
            "\nSee 'coarsefine COMMAND --help' for a command's options.",
        ]
    )
