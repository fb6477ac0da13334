"""Where a model lives, and where it trains."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from coarsefine.errors import CoarsefineError, describe
from coarsefine.surgery.state import modes_preserved


def device_and_dtype(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and float type of a model's weights."""
    if not isinstance(model, nn.Module):
        raise CoarsefineError(f"model must be a torch.nn.Module; got a {type(model).__name__}.")
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    return weight.device, weight.dtype


@contextmanager
def training_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Has a model train on `device`, then returns it to its device and modes.

    If only some layers are in eval mode, the user froze them, and they stay so.
    """
    home, _ = device_and_dtype(model)
    with modes_preserved(model), torch.enable_grad():
        try:
            frozen = [module for module in model.modules() if model.training > module.training]
            model.train()
            for module in frozen:
                module.eval()
            model.to(device)
            yield
        finally:
            model.zero_grad()
            model.to(home)


def choose_device(asked: str | torch.device | None, home: torch.device) -> torch.device:
    """The device asked for, else the model's accelerator, else this rank's CUDA card."""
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
    """In hardware. Elsewhere torch emulates the type, which is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
