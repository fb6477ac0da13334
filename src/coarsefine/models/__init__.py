"""Built-in networks, each in one implementation for 1D, 2D and 3D."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from coarsefine.errors import CoarsefineError, check_choice, describe, format_shape
from coarsefine.io.description import Description
from coarsefine.models import cosmoflow, restorers
from coarsefine.models.cifar_resnets import CifarResNet, WideResNet
from coarsefine.models.layers import target_units
from coarsefine.models.neuron_inverter import NeuronInverter
from coarsefine.models.refiner import Refiner
from coarsefine.models.resnet import ResNet, layer_sizes
from coarsefine.models.unet import THICK, UNet, unet_widths
from coarsefine.surgery.coarse_model import CoarseModel, Resolution

RESTORERS: dict[str, Callable[..., nn.Module]] = {
    "restoration-unet": restorers.RestorationUNet,
    "restoration-resnet": restorers.RestorationResNet,
    "espcn": restorers.ESPCN,
    "mesh-free": restorers.MeshFreeNet,
}
MODELS: dict[str, Callable[..., nn.Module]] = {
    "resnet": ResNet,
    "cifar-resnet": CifarResNet,
    "wide-resnet": WideResNet,
    "unet": UNet,
    "cosmoflow": cosmoflow.CosmoFlow,
    "cosmoflow-mlperf": cosmoflow.MLPerfCosmoFlow,
    "neuron-inverter": NeuronInverter,
    **RESTORERS,
}
NAMES = [name for name in MODELS if not name.startswith("restoration-")]
"""The names that users give. For a restoration, unet and resnet stand for restoration-*."""
FROM_DATA = ("dims", "in_channels", "grid", "outputs", "scale", "target_mean", "target_std")


def design(
    name: str | None, data: Description, given: Mapping[str, Any], may_stay_coarse: bool = False
) -> dict[str, Any]:
    """Return the name and arguments of a built-in network for the data, with the `given` ones.

    A run stores them, so it opens unchanged when these choices improve. A network that
    `may_stay_coarse` gets its reach from a coarser grid, and any other from more levels.
    """
    channels, *grid = data.input_shape
    restores, default_name = data.corruption is not None, "unet" if data.task.spatial else "resnet"
    if data.task_name == "super-resolve":
        default_name = "espcn"
    name = name or default_name
    if restores and name in ("unet", "resnet"):
        name = f"restoration-{name}"
    if (name in RESTORERS) != restores or (not restores and (name == "unet") != data.task.spatial):
        raise CoarsefineError(
            f"{name} does not suit the task {data.task_name!r}. Use {default_name}."
        )
    if len(grid) > 3:
        raise CoarsefineError(
            "The built-in networks take up to three spatial axes, and a sample is "
            f"{format_shape(grid)}. Check --channel-axis, or name your own network with --model."
        )
    accepted = inspect.signature(MODELS[name]).parameters
    options = {"in_channels": channels, **_size_options(name, grid, data, may_stay_coarse)}
    scales_outputs = bool(data.input_mean) if restores else "target_mean" in accepted
    if scales_outputs and data.target_mean is not None:
        options["target_mean"], options["target_std"] = data.target_mean, data.target_std
    if restores:
        options |= {key: p.default for key, p in accepted.items() if p.default is not p.empty}
    known = options if restores else accepted
    for option in given:
        check_choice(f"An option of {name}", option, [o for o in known if o not in FROM_DATA])
    options |= given
    try:
        with torch.device("meta"):
            build(name, options)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise CoarsefineError(
            f"Cannot build {name} with {dict(given)}: {describe(error)}. Check --model-options."
        ) from error
    return {"name": name, "options": options}


def build(name: str, options: dict[str, Any]) -> nn.Module:
    return MODELS[name](**options)


def is_built_in(model: nn.Module) -> bool:
    return type(model) in MODELS.values()


def at_resolution(model: nn.Module, stored: Mapping[str, Any] | None) -> nn.Module:
    """Return what has the weights of a run whose summary has this `resolution`."""
    return model if stored is None else coarse_model(model, Resolution(**stored))


def coarse_model(model: nn.Module, resolution: Resolution) -> CoarseModel:
    """Return the module around `model` that takes and returns full-size samples."""
    refiner = None if resolution.refiner is None else Refiner(**resolution.refiner)
    return CoarseModel(model, resolution, refiner)


def in_target_units(model: nn.Module, data: Description) -> nn.Module:
    """Return a user's model, followed by the scaling of its outputs if the run has one."""
    if not data.scales_outputs:
        return model
    units = target_units(data.target_mean, data.target_std)
    return nn.Sequential(OrderedDict(model=model, units=units))


def _size_options(
    name: str, grid: list[int], data: Description, may_stay_coarse: bool
) -> dict[str, Any]:
    """Return the arguments that follow from the shapes of the data."""
    halvings = round(math.log2(max(1, max(grid) / 8)))
    shape = [data.outputs] if data.task.labelled else (data.target_shape or [1])
    if name in ("cifar-resnet", "wide-resnet"):
        return {"dims": len(grid), "outputs": shape}
    if name == "resnet":
        return {"dims": len(grid), "outputs": shape, **layer_sizes(grid, may_stay_coarse)}
    if name in RESTORERS:
        scale = [t // g for t, g in zip(data.target_shape[1:], grid, strict=True)]
        return {"dims": len(grid), "outputs": data.outputs, "scale": scale}
    if name == "unet":
        is_thick = data.spacing and max(data.spacing) >= THICK * min(data.spacing)
        is_volume = len(grid) == 3 and not is_thick
        return {
            **({"spacing": data.spacing} if is_thick else {}),
            "dims": len(grid),
            "outputs": data.outputs,
            "widths": unet_widths(max(2, halvings + 1), data.outputs, may_stay_coarse, is_volume),
            "scale": [t / g for t, g in zip(data.target_shape[-len(grid) :], grid, strict=True)],
        }
    options: dict[str, Any] = {"grid": grid, "outputs": data.outputs}
    if name.startswith("cosmoflow"):
        # The published depth at the published edge. Below it, room is left for two fusions.
        steps = cosmoflow.HALVINGS if name == "cosmoflow" else [1] * len(cosmoflow.MLPERF_WIDTHS)
        fitting = len([total for total in accumulate(steps) if 4 * 2**total <= min(grid)])
        options["depth"] = len(steps) if min(grid) >= 128 else max(1, fitting)
        if name == "cosmoflow" and min(grid) < 128:
            options["hidden"] = [256, 64]  # 2048 would be nearly all of a coarse step's work.
    return options
