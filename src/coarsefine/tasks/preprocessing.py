"""From a stored batch to what the model and the loss receive."""

from dataclasses import dataclass

import torch
from torch import Tensor

from coarsefine.config.training import TrainConfig
from coarsefine.data.augment import Augment, flip_and_shift
from coarsefine.data.batch import Batch
from coarsefine.data.standardise import Standardiser
from coarsefine.errors import CoarsefineError
from coarsefine.runtime.devices import to_device
from coarsefine.runtime.seeds import derive_seed
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.task import Task, is_soft


@dataclass(frozen=True)
class Preprocessor:
    """Moves a batch to the device in its stored dtype, then casts, corrupts and standardises it."""

    config: TrainConfig
    device: torch.device
    dtype: torch.dtype
    corruption: Corruption | None = None
    standardiser: Standardiser | None = None

    def inputs(self, stored: Batch) -> Batch:
        """Return the batch with its inputs ready for the model. Nothing is corrupted."""
        return self._standardised(stored.map_inputs(self._cast))

    def corrupted(self, stored: Batch, training: bool = False) -> Batch:
        """Return the batch with a restoration task's noise and holes, in the data's own units."""
        batch = stored.map_inputs(self._cast)
        if self.corruption is None:
            return batch
        corrupt = self.corruption.corrupt if training else self.corruption.corrupt_repeatably
        return batch.with_inputs(corrupt(batch.inputs))

    def batch(
        self, stored: Batch, task: Task, training: bool = False, draws: Tensor | None = None
    ) -> Batch:
        """Return the batch for the model and the loss.

        A `training` batch gets fresh noise and is augmented, by `draws` if they are given.
        """
        batch = self._standardised(self.corrupted(stored, training))
        batch = batch.with_targets(self.targets(batch.targets, task))
        if not training or (augment := self.config.augment) is None:
            return batch
        if not isinstance(augment, Augment):
            pair = augment(batch.inputs, batch.targets)
        elif draws is not None and len(draws) == len(batch):
            draws = to_device(draws, self.device)
            pair = flip_and_shift(augment, batch.inputs, batch.targets, task.spatial, draws)
        else:
            pair = augment(batch.inputs, batch.targets, spatial=task.spatial)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise CoarsefineError("augment must return a pair: (inputs, targets).")
        return batch.with_inputs(pair[0]).with_targets(pair[1])

    def augment_draws(self, label: object, count: int, dims: int) -> Tensor | None:
        """Return `Augment`'s random numbers for a whole batch, however the ranks divide it."""
        if type(self.config.augment) is not Augment:
            return None
        generator = torch.Generator().manual_seed(derive_seed(self.config.seed, "lots", label))
        return torch.rand(count, dims, generator=generator, device="cpu")

    def targets(self, targets: Tensor, task: Task) -> Tensor:
        """Return stored targets as the loss receives them."""
        targets = to_device(targets, self.device)
        # The user's own loss may want float masks, or int64 vectors, and then it gets them.
        own_loss = self.config.own_loss is not None
        if (
            task.labelled
            and not is_soft(task, targets)
            and not (own_loss and targets.is_floating_point())
        ):
            return targets.long()
        if own_loss and task.kind == "regress" and targets.dtype == torch.int64:
            return targets
        return targets.to(self.dtype)

    def _cast(self, inputs: Tensor) -> Tensor:
        return to_device(inputs, self.device).to(self.dtype)

    def _standardised(self, batch: Batch) -> Batch:
        if self.standardiser is None:
            return batch
        return batch.with_inputs(self.standardiser(batch.inputs))
