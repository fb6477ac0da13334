"""Built-in networks, each in one implementation for 1D, 2D and 3D."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from coarsefine.data.description import Description
from coarsefine.errors import CoarsefineError, by
from coarsefine.models.resnet import ResNet
from coarsefine.models.unet import UNet

MODELS: dict[str, Callable[..., nn.Module]] = {"resnet": ResNet, "unet": UNet}


def design(name: str | None, data: Description) -> dict[str, Any]:
    """The name and arguments of a built-in network that suits the data.

    A run stores them, so it opens unchanged when these choices improve.
    """
    channels, *grid = data.input_shape
    suited = "unet" if data.task.spatial else "resnet"
    if name not in (None, suited):
        raise CoarsefineError(f"{name} does not suit the task {data.task.kind!r}. Use {suited}.")
    if len(grid) > 3:
        raise CoarsefineError(
            f"The built-in networks take up to three spatial axes, and a sample is {by(grid)}. "
            "Check --channel-axis, or name your own network with --model."
        )
    halvings = round(math.log2(max(1, max(grid) / 8)))
    options: dict[str, Any] = {"dims": len(grid), "in_channels": channels}
    if suited == "resnet":
        options["outputs"] = [data.outputs] if data.task.labelled else data.target_shape or [1]
        options["widths"] = [min(16 * 2**i, 256) for i in range(min(8, max(4, halvings)))]
        options["stem_stride"] = 2 if max(grid) >= 64 else 1
    else:
        options["outputs"] = data.outputs
        options["widths"] = [16 * 2**i for i in range(min(4, max(2, halvings + 1)))]
        options["scale"] = [
            t / g for t, g in zip(data.target_shape[-len(grid) :], grid, strict=True)
        ]
    if not data.task.labelled:
        options["target_mean"], options["target_std"] = data.target_mean, data.target_std
    return {"name": suited, "options": options}


def build(name: str, options: dict[str, Any]) -> nn.Module:
    return MODELS[name](**options)
