"""A model that stays on a coarse grid, as a module that takes and returns full-size samples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import add
from typing import Any, Self

import torch
from torch import Tensor, nn

from coarsefine.grids import coordinates
from coarsefine.grids.level import Grid, Level, Rule, scaled
from coarsefine.grids.resample import interpolate, is_integer, resample_complete
from coarsefine.grids.spacing import at_level
from coarsefine.grids.windows import Region, box
from coarsefine.runtime.devices import device_and_dtype
from coarsefine.runtime.torch_compat import map_leaves, tensors_in
from coarsefine.surgery.memory_format import set_memory_format
from coarsefine.surgery.rescaling import Coordinates, rescaled
from coarsefine.surgery.resizers import resizers_in, resizing_in_proportion

MARGIN = 16
"""How far a refiner sees to each side."""


@dataclass(frozen=True)
class Resolution:
    """The grids on which a trained model runs. The field names are stored in summaries."""

    factors: Sequence[float]
    """How many times coarser than the samples the model's grid is, along each axis."""
    rule: Rule
    periodic: Sequence[int] = ()
    multiple: int = 1
    """The model takes only edges that are multiples of this."""
    output_scale: Sequence[float] | None = None
    """The targets' edges over the inputs', or None if the targets have no grid."""
    inputs: Sequence[Mapping[str, Any]] = field(default_factory=list)
    """The `key` and `kind` of each input, if there are several."""
    tile: Sequence[int] | None = None
    """What a training window covers at full resolution, if the samples are cut into patches."""
    refiner: Mapping[str, Any] | None = None
    """The arguments of the refiner, if there is one."""
    refiner_factors: Sequence[float] | None = None
    coordinates: Coordinates = field(default_factory=list)
    """The boxes and points among the targets, which the model's outputs are taken to hold too."""
    any_arguments: bool = False
    """Whether a step calls the model, so that only their shapes tell what its arguments are."""


class CoarseModel(nn.Module):
    """Restricts its inputs, runs `coarse` on them, and interpolates any maps that it returns.

    A `refiner` then corrects those maps on a finer grid. No key of the state dict is one of the
    bare model's, so weights from a coarse grid cannot be loaded into that by mistake.
    """

    def __init__(
        self, coarse: nn.Module, resolution: Resolution, refiner: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.coarse, self.refiner, self.resolution = coarse, refiner, resolution
        self._resizers = resizers_in(coarse)
        self.settled()

    def settled(self) -> Self:
        """Give the refiner the model's device, dtype and mode, and the usual memory format."""
        self.training = self.coarse.training
        if self.refiner is not None:
            self.refiner.to(*device_and_dtype(self.coarse)).train(self.training).zero_grad()
            set_memory_format(self.refiner, channels_last=False)
        return self

    def extra_repr(self) -> str:
        return f"factors={list(self.resolution.factors)}"

    def without_refiner(self) -> "CoarseModel":
        """Return a module around the same model, with no refiner."""
        return CoarseModel(
            self.coarse, replace(self.resolution, refiner=None, refiner_factors=None)
        )

    def __getattr__(self, name: str) -> Any:
        """Settings such as `config` are the model's. Its layers and methods would skip the grid."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            value = None if name[0] == "_" or name == "coarse" else getattr(self.coarse, name, None)
            if value is None or callable(value):
                raise
            return value

    def forward(self, *inputs: Any, **named: Any) -> Any:
        resolution = self.resolution
        if resolution.any_arguments:
            return self._on_any_arguments(inputs, named)
        given: dict[Any, Tensor] = dict(enumerate(inputs)) or dict(named)
        kinds = {one["key"]: one["kind"] for one in resolution.inputs}
        if len(given) == 1:
            kinds = {next(iter(given)): next(iter(kinds.values()), "field")}
        full = tuple(given[next(iter(kinds))].shape[-len(resolution.factors) :])
        if self.refiner is not None:
            [x] = given.values()
            x = self._restricted(x, _divided(full, resolution.refiner_factors or ()), "field")
            return self._interpolated(self._refined(self.refiner, self.refiner_inputs(x)), full)
        output = self._coarse_output(given, kinds, full)
        if resolution.coordinates:
            grids = [(_divided(full, resolution.factors), full)]
            output = rescaled(output, resolution.coordinates, grids, lambda x, *_: x)
        if (scale := resolution.output_scale) is None:
            return output
        return self._interpolated(output, _divided(full, [1 / ratio for ratio in scale]))

    def _on_any_arguments(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """The first argument with a grid has the samples: a batch, or a list of them."""
        resolution, dims = self.resolution, len(self.resolution.factors)
        given = (*inputs, *named.values())
        first = next(one for one in given if any(x.ndim > dims for x in tensors_in(one)))
        samples = first if isinstance(first, list | tuple) else tensors_in(first)[:1]
        fulls = [tuple(sample.shape[-dims:]) for sample in samples]
        down = [(full, _divided(full, resolution.factors)) for full in fulls]
        kind = resolution.inputs[0]["kind"] if resolution.inputs else "field"

        def restricted(x: Tensor, full: Grid, grid: Grid) -> Tensor:
            if x.shape[-dims:] != full:
                return x
            return self._restricted(x, grid, "label map" if is_integer(x) else kind)

        def interpolated(x: Tensor, grid: Grid, full: Grid) -> Tensor:
            edges = tuple(x.shape[-dims:])
            is_map = edges == grid or (x.ndim > dims + 1 and resolution.output_scale is not None)
            if not is_map or x.ndim == dims:
                return x
            if x.numel() == 0:
                return x.new_empty(*x.shape[:-dims], *scaled(edges, grid, full))
            maps = self._interpolated(x.flatten(0, -dims - 1)[None], scaled(edges, grid, full))
            return maps.reshape(*x.shape[:-dims], *maps.shape[2:])

        arguments = [rescaled(one, resolution.coordinates, down, restricted) for one in inputs]
        named = rescaled(named, resolution.coordinates, down, restricted)
        with self._on_grid(*down[0]):
            output = self.coarse(*arguments, **named)
        return rescaled(output, resolution.coordinates, [pair[::-1] for pair in down], interpolated)

    @contextmanager
    def _on_grid(self, full: Grid, grid: Grid) -> Iterator[None]:
        with at_level(full, Level(grid)), resizing_in_proportion(self._resizers, full, grid):
            yield

    def refiner_inputs(self, inputs: Tensor) -> Tensor:
        """Return `inputs`, which are on the refiner's grid, with the coarse model's outputs."""
        fine = tuple(inputs.shape[2:])
        full = _divided(fine, [1 / factor for factor in self.resolution.refiner_factors or ()])
        outputs = self._coarse_output({0: inputs}, {0: "field"}, full)
        return torch.cat([inputs, self._interpolated(outputs, fine)], 1)

    def _coarse_output(self, given: dict[Any, Tensor], kinds: dict[Any, str], full: Grid) -> Any:
        """Run the model on its grid. If it takes only some sizes, pad to one and crop its maps."""
        resolution = self.resolution
        grid, multiple = _divided(full, resolution.factors), resolution.multiple
        missing, inputs = [-edge % multiple for edge in grid], dict(given)
        for key, kind in kinds.items():
            if kind in coordinates.CORNERS:
                scale = [edge / whole for edge, whole in zip(grid, full, strict=True)]
                inputs[key] = coordinates.mapped(given[key], kind, scale)
            elif kind != "other":
                coarse = self._restricted(given[key], grid, kind)
                inputs[key] = _padded(coarse, [0] * len(grid), missing, resolution.periodic)
        with self._on_grid(full, grid):
            output = self.coarse(*inputs.values()) if 0 in inputs else self.coarse(**inputs)
        if not any(missing) or resolution.output_scale is None:
            return output
        region = Region([0] * len(grid), grid, tuple(map(add, grid, missing)))
        return map_leaves(Tensor, lambda x: region.crop(x) if x.ndim > len(grid) else x, output)

    def _refined(self, refiner: nn.Module, x: Tensor) -> Tensor:
        """Run the refiner, which on a periodic axis also sees what lies past the end."""
        grid, periodic = x.shape[2:], self.resolution.periodic
        margins = [MARGIN * (axis in periodic) for axis in range(len(grid))]
        return refiner(_padded(x, margins, margins, periodic))[box(margins, grid)]

    def _restricted(self, x: Tensor, grid: Grid, kind: str) -> Tensor:
        rule = self.resolution.rule if kind == "field" else "decimate"
        return resample_complete(x, grid, rule, self.resolution.periodic).contiguous()

    def _interpolated(self, output: Any, grid: Grid) -> Any:
        """Return a model's output with each of its maps on `grid`."""

        def on_grid(x: Tensor) -> Tensor:
            if x.ndim <= len(grid):
                return x
            if is_integer(x):
                return resample_complete(x, grid, "decimate")
            return interpolate(x, grid, self.resolution.periodic)

        return map_leaves(Tensor, on_grid, output)


def _divided(grid: Grid, factors: Sequence[float]) -> Grid:
    return tuple(max(1, round(edge / factor)) for edge, factor in zip(grid, factors, strict=True))


def _padded(
    x: Tensor, before: Sequence[int], after: Sequence[int], periodic: Sequence[int]
) -> Tensor:
    """Return `x` with its last axes lengthened. Its outer cells repeat, unless an axis wraps."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        if first or last:
            edge = x.shape[place := axis - len(before)]
            cells = torch.arange(-first, edge + last, device=x.device)
            x = x.index_select(
                place, cells % edge if axis in periodic else cells.clamp(0, edge - 1)
            )
    return x
