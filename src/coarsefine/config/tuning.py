"""The settings that make a step fast under every method."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coarsefine.errors import CoarsefineError, check_choice, check_integer


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Settings for speed.

    Args:
        threads: CPU threads for torch during the run. By default they are left as they are.
        layout: How activations lie in memory. "auto" times both ways.
        compile: Whether training steps go through torch.compile. By default they do in the
            stages that are long enough to repay it.
        keep_memory: Stop glibc from returning freed memory to the system during the run.
        mixed_precision: Train in 16 bits where the hardware can. By default CUDA does, and a CPU
            with bfloat16 does for labels, if that is faster.
        cudnn_benchmark: On CUDA, let cuDNN time its algorithms at each level.
        resident: On one GPU, keep a level there if it fits in a quarter of free memory.
        cache: Decode a repeatable dataset once, and keep each coarse level.
        cache_gb: Memory for the cache, past which it goes to disk. By default half of what is free.
        cache_dir: Where it then goes. By default COARSEFINE_CACHE, or the user's cache folder.
        data_parallel: Under torchrun, train one model on all ranks. Off, each rank is on its own.
    """

    threads: int | None = None
    layout: Literal["auto", "channels-first", "channels-last"] = "auto"
    compile: bool | None = None
    keep_memory: bool = True
    mixed_precision: bool | None = None
    cudnn_benchmark: bool = True
    resident: bool = True
    cache: bool = True
    cache_gb: float | None = None
    cache_dir: str | None = None
    data_parallel: bool = True

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, ("auto", "channels-first", "channels-last"))
        for name in ("compile", "mixed_precision"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise CoarsefineError(f"{name} must be True, False or None; got {value!r}.")
        if self.threads is not None:
            check_integer("threads", self.threads)
            object.__setattr__(self, "threads", int(self.threads))
        if self.cache_gb is not None:
            if not 0 <= self.cache_gb < math.inf:
                raise CoarsefineError(
                    f"cache_gb must be finite, and zero or more; got {self.cache_gb!r}."
                )
            object.__setattr__(self, "cache_gb", float(self.cache_gb))
        if self.cache_dir:
            object.__setattr__(self, "cache_dir", str(Path(self.cache_dir).expanduser()))
