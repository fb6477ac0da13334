"""The stored variables of one cut, under the penalty and augmented Lagrangian couplings.

For each sample, y is what the part above puts out, λ is what the part below reads in its place,
and p is the gradient that the part below finds at λ. The multiplier is kept as u = κ / 2β, which
has the units of y, so that half precision can hold both.
"""

import math

import numpy as np
import torch
from torch import Tensor

from coarsefine.config.tuning import Tuning
from coarsefine.data.store import Store
from coarsefine.plan import Split


def stored_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(np.float64 if dtype == torch.float64 else np.float16)


def layout(split: Split, samples: tuple[int, ...]) -> tuple[int, ...]:
    """For `samples` of y, the shape that holds each one's λ and then any multiplier."""
    return samples[0], 1 + (split.coupling == "augmented-lagrangian"), math.prod(samples[1:])


def auxiliary_store(tuning: Tuning, sharers: int) -> Store:
    store = Store(tuning.cache_gb, tuning.cache_dir)
    store.room //= sharers
    return store


class Auxiliary:
    """Kept by the part above the cut. A sample's first visit sets its λ to y."""

    def __init__(
        self, split: Split, beta: float, samples: tuple[int, ...], dtype: torch.dtype, store: Store
    ) -> None:
        self.beta, self._eta = beta, split.eta
        room = store.allocate(layout(split, samples), stored_dtype(dtype))
        self.cells = torch.from_numpy(room).zero_()
        self.known = np.zeros(samples[0], bool)
        self._largest = torch.finfo(self.cells.dtype).max

    def read(self, rows: Tensor, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """λ and u for the samples `rows`."""
        stored = self.cells[rows].to(y.device).to(y.dtype)
        values, *multipliers = (_shaped(part, y) for part in stored.unbind(1))
        if len(new := np.flatnonzero(~self.known[rows.numpy()])):
            values[new] = y[new]
        return values, next(iter(multipliers), None)

    def pull(self, rows: Tensor, y: Tensor, values: Tensor, u: Tensor | None) -> Tensor | None:
        """The gradient by y of the batch's mean of β‖λ − y‖² − ⟨κ, λ − y⟩, if it is not zero."""
        if not self.known[rows.numpy()].any():
            return None
        gap = y - values
        return (gap if u is None else gap.add_(u)).mul_(2 * self.beta / len(y))

    def update(
        self, rows: Tensor, y: Tensor, values: Tensor, u: Tensor | None, gradient: Tensor
    ) -> None:
        """A step on λ, of `eta` / 2β, then one on κ. `gradient` is of the batch's mean loss."""
        slope = (values - y).add_(gradient, alpha=len(y) / (2 * self.beta))
        values = torch.add(values, slope if u is None else slope.sub_(u), alpha=-self._eta)
        new = [values] if u is None else [values, (y - values).add_(u)]
        # Where one epoch ends and the next begins, a batch can hold a sample twice.
        samples, first = np.unique(rows.numpy(), return_index=True)
        cells = torch.stack([part.movedim(1, -1).flatten(1) for part in new], 1)
        cells = cells.clamp_(-self._largest, self._largest).to(self.cells.dtype).cpu()
        self.cells.numpy()[samples], self.known[samples] = cells.numpy()[first], True


def _shaped(cells: Tensor, like: Tensor) -> Tensor:
    """Cells are stored with their channels last, as most models' activations lie in memory."""
    return cells.unflatten(1, (*like.shape[2:], like.shape[1])).movedim(-1, 1)
