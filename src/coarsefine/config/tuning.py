"""The settings that make a step fast under every method."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from coarsefine.config.options import Options, option
from coarsefine.errors import check_boolean, check_choice, check_integer, check_not_negative


def _expand_home(name: str, value: Any) -> Any:
    return str(Path(value).expanduser()) if value else value


@dataclass(frozen=True, kw_only=True)
class Tuning(Options):
    """Settings for speed.

    Args:
        threads: CPU threads for torch during the run. By default they are left as they are.
        layout: The memory format of kernels and activations. "auto" times both.
        compile: Whether training steps go through torch.compile. By default they do in the
            stages that are long enough to repay it.
        graphs: Whether CUDA launches each pass as one recorded graph. By default it does in long
            stages, if that is faster and the loss is built in or a module.
        keep_memory: Stop glibc from returning freed memory to the system during the run.
        mixed_precision: Train under autocast where the hardware can. By default it does if that is
            faster, and as long as rounding causes under 1% of the error. Off forbids TF32 too.
        cudnn_benchmark: On CUDA, let cuDNN time its algorithms on the shapes that are trained on.
            By default it does in the stages that are compiled, since that takes seconds.
        resident: On one GPU, hold the data there if it fits in a quarter of the spare memory.
        cache: Decode a repeatable dataset once, and cache each coarse level.
        cache_gb: Memory for the cache, past which it goes to disk. By default half of what is free.
        cache_dir: Its folder on disk. By default COARSEFINE_CACHE, or the user's cache folder.
        cache_limit_gb: How much stays in that folder for later runs. 0 keeps nothing.
        cache_key: A name under which data that is given in Python is cached too. Nothing notices if
            that data changes, so then change the name.
        data_parallel: Under torchrun, train one model on all ranks. Off, each rank is on its own.
    """

    threads: int | None = option(None, check=check_integer)
    layout: Literal["auto", "channels-first", "channels-last"] = "auto"
    compile: bool | None = option(None, check=check_boolean)
    graphs: bool | None = option(None, check=check_boolean)
    keep_memory: bool = True
    mixed_precision: bool | None = option(None, check=check_boolean)
    cudnn_benchmark: bool | None = option(None, check=check_boolean)
    resident: bool = True
    cache: bool = True
    cache_gb: float | None = option(None, check=check_not_negative)
    cache_dir: str | None = option(None, check=_expand_home)
    cache_limit_gb: float = option(50.0, check=check_not_negative)
    cache_key: str | None = option(None, flag=False)
    data_parallel: bool = True

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, ("auto", "channels-first", "channels-last"))
        super().__post_init__()
