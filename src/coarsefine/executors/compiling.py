"""`torch.compile` for one stage. Everything else in a run is eager.

Each grid needs a compilation of its own, so a model that the user has compiled would otherwise be
compiled again for every level that the probe tries, and for every evaluation.
"""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from coarsefine.data.batch import Batch
from coarsefine.executors.fast_path import TOLERANCE, FastPath
from coarsefine.executors.replica import Replica, Term
from coarsefine.runtime.torch_compat import is_compiled, recompile_limit
from coarsefine.surgery.head import Forward

MAX_COMPILED_GRAPHS = 64
AUTOCAST_TOLERANCE = 0.7
"""Under autocast, fused kernels round in other places than eager ones, so gradients differ more."""


def eager() -> AbstractContextManager[Any]:
    """Return a context in which even a model that the user has compiled runs eagerly."""
    return torch.compiler.set_stance("force_eager")


class Compiled(FastPath):
    """Sends passes like `term` through `torch.compile`. The model itself is not changed."""

    name = "torch.compile"
    min_speedup = 1.03

    def __init__(self, replica: Replica, term: Term) -> None:
        super().__init__(replica, term.level)
        self._term = term

    def prepare(self) -> bool:
        tolerance = AUTOCAST_TOLERANCE if self.replica.autocasts_at(self.level) else TOLERANCE
        # The warnings are about torch's own code.
        with warnings.catch_warnings(action="ignore"), recompile_limit(MAX_COMPILED_GRAPHS):
            self._forward = _compile(self.replica.model, self.replica.objective.forward)
            return self.matches_eager(self._term, tolerance)

    def switch(self, on: bool) -> None:
        self.replica.compiled = self._forward if on else None


def _compile(model: nn.Module, forward: Forward) -> Forward:
    """Compile for the first batch's shape. A loader's short batch is not worth compiling again."""
    compiled: Any = model if is_compiled(model) else torch.compile(model, dynamic=False)
    first_shape = None

    def compiled_forward(model: nn.Module, batch: Batch) -> Any:
        nonlocal first_shape
        first_shape = first_shape or batch.inputs.shape
        if batch.inputs.shape != first_shape:
            return forward(model, batch)
        with torch.compiler.set_stance("default"):
            return forward(compiled, batch)

    return compiled_forward
