"""Printing from a command. Of several ranks, only one prints each thing."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta

STORE_TIMEOUT = timedelta(seconds=30)


def rank() -> int:
    return int(os.environ.get("RANK") or 0) if "WORLD_SIZE" in os.environ else 0


def print_status(text: str) -> None:
    """Print progress or a warning, on standard error."""
    if rank() == 0:
        print(text, file=sys.stderr, flush=True)


def print_result(text: str) -> None:
    if rank() == 0:
        print(text)


def print_error(text: str) -> None:
    """Print an error. Under torchrun, only the first rank to fail does."""

    def show() -> None:
        where = "" if rank() == 0 else f" on rank {rank()}"
        print(f"error{where}: {text}", file=sys.stderr, flush=True)

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _once_for_the_job(show)
    else:
        show()


def _once_for_the_job(action: Callable[[], None]) -> None:
    """Run `action` on the first rank to get here, which the launcher's key-value store decides.

    The others wait until it is done, since the launcher ends all ranks as soon as one has exited.
    """
    import torch.distributed as dist

    key = f"coarsefine/error/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    try:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(host, port, timeout=STORE_TIMEOUT)  # type: ignore[attr-defined]
        if store.add(key, 1) > 1:
            store.wait([f"{key}/done"])
            return
    except dist.DistError:  # The launcher has gone.
        action()
        return
    action()
    store.set(f"{key}/done", "")
