"""Calls the user's loss, with the batch's inputs and cell size if it asks for them."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from coarsefine.data.batch import Batch
from coarsefine.grids.spacing import cell_edges
from coarsefine.runtime.torch_compat import map_leaves


class LossBatch(NamedTuple):
    """What a loss with a parameter named `batch` is given there."""

    inputs: Any
    """As the model got them."""
    spacing: tuple[float, ...]
    """The cell size on each axis, in cells of the full grid."""


class UserLoss:
    """A user-supplied loss, as a function of the model's output and the batch."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        try:
            called = function.forward if isinstance(function, nn.Module) else function
            # The first two are the outputs and the targets, whatever they are called.
            self.takes_batch = "batch" in list(inspect.signature(called).parameters)[2:]
        except ValueError:  # A function in C has no signature.
            self.takes_batch = False

    def __call__(self, output: Any, batch: Batch) -> Tensor:
        if not self.takes_batch:
            return self.function(output, batch.given_targets)
        seen = LossBatch(batch.given_inputs, tuple(cell_edges(batch.grid, None)))
        return self.function(output, batch.given_targets, batch=seen)

    def on_cpu(self, batch: Batch) -> Callable[[Any, Tensor], Tensor]:
        """Return the loss of an output and a first target on the CPU, with the rest of `batch`.

        Trial values are tried there, since one out of range would take a CUDA context down with it.
        """
        function, rest = self.function, batch.map(Tensor.cpu)
        loss = UserLoss(
            copy.deepcopy(function).cpu() if isinstance(function, nn.Module) else function
        )

        def call(output: Any, targets: Tensor) -> Tensor:
            with _OnCpu():
                return loss(output, rest.with_targets(targets))

        return call


class _OnCpu(TorchFunctionMode):
    """Brings what a function holds on a device, such as class weights, to the CPU as it is used."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(Tensor, Tensor.cpu, (args, kwargs or {}))
        return func(*args, **kwargs)
