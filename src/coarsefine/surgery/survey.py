"""Watches a forward pass to learn which weights act on flattened features.

It follows torch's functions, not modules, so it does not matter how the user wrote the flatten.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from coarsefine.runtime.torch_compat import tensors_in
from coarsefine.surgery.convolutions import Convolution
from coarsefine.surgery.state import tensors

Features = tuple[tuple[int, ...], ...]
"""What a row of features was flattened from: one shape for each concatenated part."""

_RESHAPES = {Tensor.view, Tensor.reshape, torch.reshape}
_FLATTENS = _RESHAPES | {Tensor.flatten, torch.flatten, Tensor.squeeze, torch.squeeze}
_JOINS = {torch.cat, torch.concat, torch.concatenate}


@dataclass(frozen=True)
class Flat:
    """A tensor whose last axis runs over flattened features."""

    features: Features
    summed: bool
    """True for a linear layer's weight, whose products are added up."""


def width(features: Features) -> int:
    """Return the number of features in a row."""
    return sum(math.prod(part) for part in features)


class AnySizeFlatten(TorchFunctionMode):
    """Reads `x.view(-1, 400)` as `x.flatten(1)`, where 400 is a width at full resolution."""

    def __init__(self, widths: frozenset[int]) -> None:
        super().__init__()
        self.widths = widths
        self.needed = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _RESHAPES and len(args) > 1 and args[0].ndim > 2:
            x = args[0]
            shape = args[1] if isinstance(args[1], tuple | list) else args[1:]
            fixed = len(shape) == 2 and shape[0] in (-1, len(x)) and shape[1] in self.widths
            # With the last axis kept, the rows are cells and not samples, at any size.
            if fixed and x.numel() != len(x) * shape[1] and x.shape[-1] != shape[1]:
                self.needed = True
                return x.flatten(1)
        return func(*args, **(kwargs or {}))


class Survey(AnySizeFlatten):
    """Records which tensors act on flattened features, in `flats`.

    A layer of the wrong width is skipped, so that the pass goes on.
    """

    def __init__(self, model: nn.Module, widths: frozenset[int] = frozenset()) -> None:
        super().__init__(widths)
        self.flats: dict[str, Flat] = {}
        self.flattened_widths: set[int] = set()
        self.order: dict[str, bool] = {}
        """The model's tensors as they are first used, and whether they act on a grid."""
        self.work = 0
        """How many values the pass computed: a measure of cost that needs no timing."""
        self.convolutions: set[Convolution] = set()
        self.output: Any = None
        """The pass's output, with tensors that have a shape and no values."""
        self._names = {id(tensor): name for name, tensor in tensors(model).items()}
        # Holding each tensor keeps its id from being used again.
        self._origins: dict[int, tuple[Tensor, Features]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = tensors_in([args, kwargs])
        if convolution := Convolution.of(func, args, kwargs):
            self.convolutions.add(convolution)
        result = None
        if func in (F.linear, F.batch_norm, F.layer_norm, F.rms_norm) and given[0].ndim == 2:
            result = self._visit_layer(func is F.linear, given[0], given[1:])
        if result is None:
            result = super().__torch_function__(func, types, args, kwargs)
        if outputs := tensors_in(result):
            on_grid = math.prod(outputs[0].shape[2:]) > 1
            for tensor in given:
                if tensor.ndim and id(tensor) in self._names:
                    self.order.setdefault(self._names[id(tensor)], on_grid)
        if isinstance(result, Tensor) and given:
            self.work += result.numel()
            if func is not F.linear and (features := self._trace(func, given, result)):
                self._origins[id(result)] = result, features
        return result

    @cached_property
    def unsafe_convolutions(self) -> list[Convolution]:
        """Those of the finished pass that a CPU must not train in bfloat16, smallest first."""
        unsafe = (one for one in self.convolutions if one.is_unsafe_in_cpu_bfloat16)
        return sorted(unsafe, key=lambda one: (one.input_shape, one.weight_shape))

    def forget_activations(self) -> None:
        self._origins.clear()

    def _visit_layer(self, linear: bool, x: Tensor, weights: list[Tensor]) -> Tensor | None:
        """Record a layer's flattened input. Return a stand-in result if its width is wrong."""
        if id(x) not in self._origins:
            return None
        per_feature = weights[:1] if linear else weights  # A linear layer's bias is per output.
        in_model = [weight for weight in per_feature if id(weight) in self._names]
        for weight in in_model:
            self.flats[self._names[id(weight)]] = Flat(self._origins[id(x)][1], summed=linear)
        if all(weight.shape[-1] == x.shape[1] for weight in in_model):
            return None
        return x.new_zeros(len(x), len(weights[0])) if linear else x

    def _trace(self, func: Any, given: list[Tensor], result: Tensor) -> Features | None:
        """Return the flattened features that `result` holds, if it holds any."""
        x = given[0]
        if func in _FLATTENS and 1 < result.ndim < x.ndim and len(result) == len(x):
            if result.ndim == 2 and func in _RESHAPES:
                self.flattened_widths.add(result.shape[1])
            return self._features(x)
        traced = [part for part in given if id(part) in self._origins]
        if func in _JOINS and traced and result.ndim == 2 and len(result) == len(x):
            return tuple(shape for part in given for shape in self._features(part))
        return next((self._features(part) for part in traced if part.shape == result.shape), None)

    def _features(self, x: Tensor) -> Features:
        return self._origins[id(x)][1] if id(x) in self._origins else (tuple(x.shape[1:]),)
