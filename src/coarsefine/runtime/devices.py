"""Where a model lives and where it trains, what that device can do, and copies to and from it."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError, describe

OVERLAPPED_BYTES = 2**20
"""A larger copy to a CUDA device gets a stream of its own, so that it runs beside a step."""
MIXED_DEVICES = re.compile(r"on the same device|type \(torch\.\w+Tensor\)")
"""What torch says of tensors on two devices. A convolution names their types instead."""


def device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and float type of a model's weights."""
    if not isinstance(model, nn.Module):
        raise CoarsefineError(f"model must be a torch.nn.Module; got a {type(model).__name__}.")
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    return weight.device, weight.dtype


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator(check_available=True)


def choose_device(
    asked: str | torch.device | None, home: torch.device, dtype: torch.dtype = torch.float32
) -> torch.device:
    """Return the device asked for, else the model's accelerator, else this rank's, if it suits."""
    if asked is None:
        asked = home
        if home.type == "cpu" and (found := accelerator()) and _suits(found, dtype):
            asked = found.type
    try:
        is_one_of_several = "LOCAL_RANK" in os.environ and torch.accelerator.device_count() > 1
        if is_one_of_several and (found := accelerator()) and str(asked) == found.type:
            asked = f"{found.type}:{os.environ['LOCAL_RANK']}"
        return torch.empty(0, dtype=dtype, device=asked).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise CoarsefineError(
            f"The device {asked!r} cannot be used: {describe(error)}. Try 'cpu'."
        ) from error


def _suits(device: torch.device, dtype: torch.dtype) -> bool:
    """Apple's GPU has no float64, and ranks cannot exchange its tensors."""
    has_ranks = int(os.environ.get("WORLD_SIZE") or 1) > 1
    if has_ranks and device.type == "mps":
        return False
    return dtype != torch.float64 or has_float64(device)


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` the one that is meant where no index is given."""
    if device.type == "cpu" or torch.accelerator.device_count() < 2:
        return nullcontext()
    return torch.accelerator.device_index(device.index)


@contextmanager
def explaining_mixed_devices(device: torch.device) -> Iterator[None]:
    """Give the right remedy if a trial fails on a tensor that the user has left on the CPU."""
    try:
        yield
    except CoarsefineError as error:
        cause = error.__cause__
        if device.type == "cpu" or cause is None or not MIXED_DEVICES.search(str(cause)):
            raise
        raise CoarsefineError(
            f"The run is on {device}, but something that it uses is not: {describe(cause)}. The "
            "model, the batches, and a loss or step that is a module are moved for you. Move any "
            "other tensor or network there yourself, or pass device='cpu'."
        ) from cause


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has it. Elsewhere torch emulates it, slower than float32."""
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    ask = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return ask is not None and bool(ask(including_emulation=False))


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_tf32_supported()


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


def is_tf32_forbidden() -> bool:
    """Return whether the user has asked torch for exact convolutions, by either of its settings."""
    with suppress(RuntimeError):  # The older flag cannot be read if the newer one differs.
        return not torch.backends.cudnn.allow_tf32
    return bool(torch.backends.cudnn.conv.fp32_precision == "ieee")  # type: ignore[attr-defined]


@contextmanager
def using_tf32(wanted: bool) -> Iterator[None]:
    """Let CUDA's convolutions and matrix products round their factors to 11 bits, or forbid it.

    torch has two sets of settings for this. The kernels follow `fp32_precision`, and reading one of
    the older flags raises unless it agrees with that. So both are set, and both are restored.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operations = cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    before = [operation.fp32_precision for operation in operations]

    def set_precisions(*precisions: str) -> None:
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision

    # With these, the flag of products can always be read, and that of cuDNN if it is on.
    set_precisions("tf32", "tf32", "ieee", "ieee")
    products, convolutions = torch.get_float32_matmul_precision(), False
    with suppress(RuntimeError):
        convolutions = cudnn.allow_tf32
    try:
        cudnn.allow_tf32 = wanted
        torch.set_float32_matmul_precision("high" if wanted else "highest")
        set_precisions(*["tf32" if wanted else "ieee"] * 3, "ieee")
        yield
    finally:
        cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
        for operation, precision in zip(operations, before, strict=True):
            operation.fp32_precision = "none"  # It then follows the setting of its backend.
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """Surround evaluation and prediction. By default cuDNN would round."""
    return using_tf32(False) if has_tf32(device) else nullcontext()


def device_name(device: torch.device) -> str:
    ask = getattr(torch.get_device_module(device), "get_device_name", None)
    return device.type if ask is None else str(ask(device))


def spare_memory(device: torch.device) -> int:
    """Return an accelerator's bytes that no step so far has needed, or 0 if it does not say."""
    try:
        torch.accelerator.empty_cache()
        free, total = torch.accelerator.get_memory_info(device)
        return min(free, total - torch.accelerator.max_memory_allocated(device))
    except (RuntimeError, NotImplementedError):
        return 0


def forget_peak_memory(device: torch.device) -> None:
    """Keep what earlier runs needed out of `spare_memory`."""
    if device.type != "cpu":
        with suppress(RuntimeError, NotImplementedError):
            torch.accelerator.reset_peak_memory_stats(device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and (
        "allocate" in str(error) or "of memory" in str(error)
    )


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to an accelerator does not make the host wait.

    The host runs ahead of a GPU, so the next batch is on its way while this one trains.
    """
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    if device.type != "cuda":
        # Without pinned memory, Apple's GPU might read the source after it has been freed.
        return tensor.to(device, non_blocking=device.type != "mps")
    if tensor.nbytes < OVERLAPPED_BYTES:
        return tensor.pin_memory().to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def forbidding_waits(device: torch.device) -> Iterator[None]:
    """Make it an error for the host to wait for a device that has graphs."""
    module = torch.get_device_module(device)

    def set_mode(mode: int | str) -> None:
        with warnings.catch_warnings(action="ignore"):  # It says that the mode is a prototype.
            module.set_sync_debug_mode(mode)

    before = module.get_sync_debug_mode()
    try:
        set_mode("error")
        yield
    finally:
        set_mode(before)


def host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return main memory that `device` can copy to and from while the host goes on."""
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def recorded_event(device: torch.device) -> Any:
    """Return an event that is reached once an accelerator has done all that it was given."""
    event = torch.get_device_module(device).Event()
    event.record()
    return event


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
