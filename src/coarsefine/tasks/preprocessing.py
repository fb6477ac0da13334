"""From a stored batch to what the model and the loss receive."""

from dataclasses import dataclass

import torch
from torch import Tensor

from coarsefine.config.training import Recipe
from coarsefine.data.augment import Augment
from coarsefine.data.samples import Batch
from coarsefine.errors import CoarsefineError
from coarsefine.runtime.seeds import derive_seed
from coarsefine.tasks.task import Task


@dataclass(frozen=True)
class Feed:
    recipe: Recipe
    device: torch.device
    dtype: torch.dtype

    def inputs(self, x: Tensor) -> Tensor:
        return self._standardised(self._moved(x).to(self.dtype))

    def corrupted(self, x: Tensor, fresh: bool = False) -> Tensor:
        """Stored inputs with a restoration task's noise and holes, in their own units."""
        x, corruption = self._moved(x).to(self.dtype), self.recipe.corruption
        if corruption is None:
            return x
        return corruption.spoil(x) if fresh else corruption.spoil_repeatably(x)

    def lots(self, label: object, dims: int, count: int) -> Tensor | None:
        """What `Augment` does to each sample of a whole batch, however the ranks divide it."""
        if type(self.recipe.augment) is not Augment:
            return None
        generator = torch.Generator().manual_seed(derive_seed(self.recipe.seed, "lots", label))
        return torch.rand(count, dims, generator=generator, device="cpu")

    def batch(
        self, stored: Batch, task: Task, augment: bool = False, lots: Tensor | None = None
    ) -> Batch:
        """`augment` marks a training step, which also draws fresh noise and holes."""
        x, y = self._standardised(self.corrupted(stored[0], augment)), self._moved(stored[1])
        # The user's own loss may want float masks, or int64 vectors, and then it gets them.
        theirs = self.recipe.loss is not None
        if task.labelled and not (theirs and y.is_floating_point()):
            y = y.long()
        elif not (theirs and task.kind == "regress" and y.dtype == torch.int64):
            y = y.to(self.dtype)
        if not augment or self.recipe.augment is None:
            return x, y
        if isinstance(self.recipe.augment, Augment):
            if lots is not None and len(lots) == len(x):
                return self.recipe.augment._apply(x, y, task.spatial, self._moved(lots))
            return self.recipe.augment(x, y, spatial=task.spatial)
        pair = self.recipe.augment(x, y)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise CoarsefineError("augment must return a pair: (inputs, targets).")
        return pair[0], pair[1]

    def _standardised(self, x: Tensor) -> Tensor:
        return x if self.recipe.standardiser is None else self.recipe.standardiser(x)

    def _moved(self, x: Tensor) -> Tensor:
        """Batches travel in their compact dtype, and to CUDA without waiting."""
        if self.device.type == "cuda" and x.device.type == "cpu":
            return x.pin_memory().to(self.device, non_blocking=True)
        return x.to(self.device)
