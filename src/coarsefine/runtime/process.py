"""The process-wide state that a run changes, and the memory that it has used."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from coarsefine.config.tuning import Tuning
from coarsefine.runtime.cudnn import searches_held_back

# Parameters of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


@contextmanager
def process_tuned(tuning: Tuning, cuda: bool) -> Iterator[None]:
    """Apply the process-wide settings of `tuning`, and undo them afterwards."""
    with ExitStack() as undo:
        if tuning.threads is not None:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(tuning.threads)
        if cuda:
            undo.enter_context(searches_held_back(tuning.cudnn_benchmark))
        if tuning.keep_memory and platform.libc_ver()[0] == "glibc":
            undo.enter_context(_freed_memory_kept())
        yield


def peak_memory(device: torch.device | None = None) -> int:
    """Return the most bytes that this process has had resident, or on an accelerator."""
    if device is not None and device.type not in ("cpu", "mps"):  # Apple's shares main memory.
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextmanager
def _freed_memory_kept() -> Iterator[None]:
    """By default glibc unmaps each large activation, and the next step faults it in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # Once set, the thresholds no longer adapt, so leave them where adapting would end.
        libc.mallopt(M_MMAP_MAX, 65536)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)
