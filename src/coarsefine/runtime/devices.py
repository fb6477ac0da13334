"""Where a model lives, and where it trains."""

import os

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError, describe


def device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and float type of a model's weights."""
    if not isinstance(model, nn.Module):
        raise CoarsefineError(f"model must be a torch.nn.Module; got a {type(model).__name__}.")
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    return weight.device, weight.dtype


def choose_device(asked: str | torch.device | None, home: torch.device) -> torch.device:
    """Return the device asked for, else the model's accelerator, else this rank's GPU."""
    if asked is None:
        asked = "cuda" if home.type == "cpu" and torch.cuda.is_available() else home
    try:
        if str(asked) == "cuda" and "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
            asked = f"cuda:{os.environ['LOCAL_RANK']}"
        return torch.empty(0, device=asked).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise CoarsefineError(
            f"The device {asked!r} cannot be used: {describe(error)}. Try 'cpu'."
        ) from error


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has it. Elsewhere torch emulates it, slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy to a GPU does not make the host wait."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
