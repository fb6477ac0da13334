"""Head prolongation: resizing the layers behind a flatten to suit each grid."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from coarsefine.data.batch import Batch
from coarsefine.grids.level import Grid
from coarsefine.grids.resample import resample
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.surgery.convolutions import Convolution
from coarsefine.surgery.resizers import resizers_in, resizing_in_proportion
from coarsefine.surgery.split import top_of
from coarsefine.surgery.state import set_data, state_preserved, tensors
from coarsefine.surgery.survey import AnySizeFlatten, Features, Flat, Survey, width

Forward = Callable[[nn.Module, Batch], Any]


def call_on_inputs(model: nn.Module, batch: Batch) -> Any:
    return batch.call(model)


class _Pass(nn.Module):
    """A whole forward pass as a module, which `functional_call` needs."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model, self._forward = model, forward

    def forward(self, batch: Batch) -> Any:
        return self._forward(self.model, batch)


def transfer(values: Tensor, old: Features, new: Features, summed: bool) -> Tensor:
    """Return `values`, whose last axis runs over the features `old`, resized to those of `new`.

    A weight is shared out among the new cells that its own cell covers. After a prolongation the
    layer therefore gives, for any feature map, what it gave before for that map's cell means.
    """
    parts = values.split([math.prod(shape) for shape in old], -1)
    moved = []
    for part, before, after in zip(parts, old, new, strict=True):
        part = resample(part.unflatten(-1, before), after, "mean").flatten(values.ndim - 1)
        moved.append(part * (math.prod(before) / math.prod(after)) if summed else part)
    return torch.cat(moved, -1)


class Head:
    """The tensors of a model whose shapes depend on the grid. There may be none."""

    def __init__(self, model: nn.Module, example: Batch, forward: Forward = call_on_inputs) -> None:
        """`example` is a batch at full resolution, and `forward` runs the model on a batch."""
        self.model, self._forward, self._resizers = model, forward, resizers_in(model)
        self.full = self.grid = example.grid
        self._surveys: dict[Grid, Survey] = {}
        self._widths: frozenset[int] = frozenset()
        self.frozen: dict[str, Tensor] = {}
        """The full-size values of the tensors that are resized but not trained."""
        self.survey(example)
        self._widths = frozenset(self._surveys[self.full].flattened_widths)

    def survey(self, example: Batch) -> int:
        """Record the head's shape on the grid of `example`. Return one sample's work."""
        grid = example.grid
        if grid not in self._surveys:
            survey = Survey(self.model, self._widths)
            with state_preserved(self.model), torch.no_grad(), self.resizing(grid), survey:
                output = self._forward(self.model, example)
            survey.output = map_leaves(Tensor, lambda tensor: tensor.to("meta"), output)
            survey.forget_activations()
            survey.work //= len(example)
            full = self._surveys.get(self.full, survey)
            if _feature_ndims(survey) != _feature_ndims(full):
                raise ValueError("its features are flattened in another way at this size")
            self._surveys[grid] = survey
        return self._surveys[grid].work

    def of_copy(self, model: nn.Module) -> "Head":
        """Return the head of a full-size copy of the model, such as a moving average."""
        head = copy.copy(self)
        head.model, head.grid, head.frozen = model, self.full, {}
        return head

    def convolutions_at(self, grid: Grid) -> set[Convolution]:
        """Return the convolutions that the model runs on a surveyed grid."""
        return self._surveys[grid].convolutions

    def unsafe_convolutions_at(self, grid: Grid) -> list[Convolution]:
        """Return the convolutions on a surveyed grid that a CPU must not train in bfloat16."""
        return self._surveys[grid].unsafe_convolutions

    def output_at(self, grid: Grid) -> Any:
        """Return the model's output on a surveyed grid, as tensors with no values."""
        return self._surveys[grid].output

    @property
    def work(self) -> int:
        """The number of values that the model computes for one sample at full resolution."""
        return self._surveys[self.full].work

    @property
    def resized(self) -> list[str]:
        """The names of the tensors whose shapes differ between the grids surveyed so far."""
        return [
            name
            for name, flat in self._surveys[self.full].flats.items()
            if any(survey.flats[name] != flat for survey in self._surveys.values())
        ]

    @property
    def order(self) -> dict[str, bool]:
        """The tensors' names in the order of their first use, and whether each acts on a grid."""
        return self._surveys[self.full].order

    @property
    def keeps_positions(self) -> bool:
        """Whether the model flattens several cells, and so can tell where something lies."""
        flats = self._surveys[self.full].flats.values()
        return any(math.prod(part[1:]) > 1 for flat in flats for part in flat.features)

    def top(self, first: str | None) -> tuple[str, ...]:
        """Return the names of the tensors from the layer `first` on. See `top_of`."""
        return top_of(self.model, self.order, self.resized, first)

    def resize(self, grid: Grid, *optimizers: torch.optim.Optimizer) -> None:
        """Resize the head, and the optimizers' moments, for a surveyed grid."""
        named = tensors(self.model)
        before, full = self._surveys[self.grid].flats, self._surveys[self.full].flats
        resized = {}
        for name, flat in self._surveys[grid].flats.items():
            tensor = named[name]
            old = before[name].features
            if old == flat.features:
                continue
            for optimizer in optimizers:
                if tensor in optimizer.state:
                    _transfer_state(optimizer, tensor, old, flat)
            values = tensor.data
            if self._is_frozen(name, tensor):
                # What is not trained must come back exactly, so it always starts from full size.
                values = self.frozen.setdefault(name, values)
                old = full[name].features
            resized[name] = transfer(values, old, flat.features, flat.summed)
        # Only now, so that running out of memory cannot leave the head on two grids.
        for name, values in resized.items():
            self._assign(name, named[name], values)
        self.grid = grid

    @contextmanager
    def resized_to(self, grid: Grid) -> Iterator[None]:
        """Resize the head temporarily, and then restore it exactly."""
        current = self.grid
        named = tensors(self.model)
        saved = {name: named[name].data for name in self._surveys[current].flats}
        self.resize(grid)
        try:
            yield
        finally:
            for name, values in saved.items():
                self._assign(name, named[name], values)
            self.grid = current

    def flattening(self, grid: Grid) -> AbstractContextManager[Any]:
        """Return a context in which a model with a hard-coded flatten width runs on `grid`."""
        return AnySizeFlatten(self._widths) if self._surveys[grid].needed else nullcontext()

    def resizing(self, grid: Grid) -> AbstractContextManager[None]:
        """Return a context in which a model that resizes its inputs does less work on `grid`."""
        return resizing_in_proportion(self._resizers, self.full, grid)

    def call(self, batch: Batch, grid: Grid | None = None, compiled: Forward | None = None) -> Any:
        """Return the result of the forward pass, or of its `compiled` form.

        On another `grid` than the head's own, a resampled copy of the head is used, and gradients
        flow through it to the real one.
        """
        current, wanted = self._surveys[self.grid], self._surveys[grid or self.grid]
        moved = {name: flat for name, flat in wanted.flats.items() if flat != current.flats[name]}
        with self.flattening(grid or self.grid), self.resizing(grid or self.grid):
            if not moved:
                return (compiled or self._forward)(self.model, batch)
            named = tensors(self.model)
            resampled = {
                name: transfer(
                    named[name], current.flats[name].features, flat.features, flat.summed
                )
                for name, flat in moved.items()
            }
            try:
                for name, values in resampled.items():
                    self._set_width(name, values.shape[-1])
                replaced = {f"model.{name}": values for name, values in resampled.items()}
                return functional_call(_Pass(self.model, self._forward), replaced, (batch,))
            finally:
                for name in resampled:
                    self._set_width(name, named[name].shape[-1])

    def _is_frozen(self, name: str, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter):
            return not tensor.requires_grad
        return not self._owner(name).training

    def _owner(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def _assign(self, name: str, tensor: Tensor, values: Tensor) -> None:
        set_data(tensor, values)
        self._set_width(name, values.shape[-1])

    def _set_width(self, name: str, size: int) -> None:
        """Update the attribute in which a tensor's layer records its number of features."""
        owner = self._owner(name)
        if isinstance(owner, nn.Linear):
            owner.in_features = size
        elif isinstance(owner, nn.BatchNorm1d):
            owner.num_features = size
        elif isinstance(owner, nn.LayerNorm | nn.RMSNorm):
            owner.normalized_shape = (size,)


def _feature_ndims(survey: Survey) -> dict[str, list[int]]:
    return {name: [len(part) for part in flat.features] for name, flat in survey.flats.items()}


def _transfer_state(
    optimizer: torch.optim.Optimizer, parameter: Tensor, old: Features, new: Flat
) -> None:
    """Resize the optimizer's state for one parameter.

    Moments follow the gradient, which is a value for each cell, so they are not shared out.

    Adam, though, moves each of a linear layer's smaller weights as far as it moved the one that
    they came from. Raising its second moment keeps a step's effect on the output as it was, and
    wears off over some thousands of steps.
    """
    state = optimizer.state[parameter]
    for key, value in state.items():
        if isinstance(value, Tensor) and value.ndim and value.shape[-1] == width(old):
            state[key] = transfer(value, old, new.features, summed=False)
            if new.summed and key in ("exp_avg_sq", "max_exp_avg_sq"):
                state[key] = state[key] * (width(new.features) / width(old)) ** 2
