"""The entry point: picks the command, and turns errors into messages and exit statuses."""

import os
import sys
import warnings
from importlib import import_module
from typing import Any

from coarsefine.cli.console import print_error, print_status
from coarsefine.cli.options import COMMANDS, RESUME_HINTS, LaunchOptions
from coarsefine.config.options import from_values
from coarsefine.errors import CoarsefineError, CoarsefineWarning, check_choice
from coarsefine.version import __version__


def main(argv: list[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"coarsefine {__version__}" if name == "--version" else _overview())
        return 0
    try:
        check_choice("The command", name, COMMANDS)
        from coarsefine.cli.parsing import parse

        paths, flags = parse(name, rest)
        groups = [group for group in COMMANDS[name].groups if group is not LaunchOptions]
        options = [flags] if COMMANDS[name].resumes else [from_values(g, flags) for g in groups]
        workers = from_values(LaunchOptions, flags).workers
        if workers > 1 and "RANK" not in os.environ:
            from coarsefine.cli.launch import launch

            return launch([name, *rest], workers, flags.get("device"))
        with warnings.catch_warnings():
            warnings.simplefilter("always", CoarsefineWarning)
            warnings.showwarning = _show_warning
            import_module(f"coarsefine.cli.commands.{name}").run(*paths, *options)
    except CoarsefineError as error:
        print_error(str(error))
        return 2
    except BrokenPipeError:  # As after `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt as error:
        if number := getattr(error, "number", 0):
            print_status(f"\n{error}")
            return 128 + int(number)
        print_status(f"\nInterrupted.{RESUME_HINTS.get(name, '')}")
        return 130
    return 0


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print_status(f"warning: {message}")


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
