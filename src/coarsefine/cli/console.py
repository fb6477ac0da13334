"""Of the ranks that run a command, only the first speaks."""

import os
import sys


def rank() -> int:
    return int(os.environ.get("RANK") or 0) if "WORLD_SIZE" in os.environ else 0


def print_status(text: str) -> None:
    """Progress or a warning, on standard error."""
    if not rank():
        print(text, file=sys.stderr, flush=True)


def print_result(text: str) -> None:
    if not rank():
        print(text)
