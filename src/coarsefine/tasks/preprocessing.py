"""From a stored batch to what the model and the loss receive."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coarsefine.config.training import TrainConfig
from coarsefine.data.augment import Augment, augmented
from coarsefine.data.batch import Batch
from coarsefine.data.standardise import Standardiser
from coarsefine.errors import CoarsefineError
from coarsefine.grids.resample import is_integer
from coarsefine.runtime.devices import to_device
from coarsefine.runtime.seeds import derive_seed
from coarsefine.tasks.base import Task


@dataclass(frozen=True)
class Preprocessor:
    """Moves a batch to the device in its stored dtype, then casts, corrupts and standardises it."""

    config: TrainConfig
    device: torch.device
    dtype: torch.dtype
    standardiser: Standardiser | None = None
    fills_missing: bool = False
    """Whether NaN in the inputs is a missing cell, which is zero once they are standardised."""

    def inputs(self, stored: Batch) -> Batch:
        """Return the batch with its inputs ready for the model. Nothing is corrupted."""
        return self._standardised(self.cast(stored))

    def batch(
        self, stored: Batch, task: Task, training: bool = False, draws: Tensor | None = None
    ) -> Batch:
        """Return the batch for the model and the loss.

        A `training` batch gets fresh noise and is augmented, by `draws` if they are given.
        """
        batch = self._standardised(task.corrupted(self.cast(stored), training))
        if batch.form is None:
            batch = batch.with_targets(self.targets(batch.targets, task))
        if not training or (augment := self.config.augment) is None:
            return batch
        if type(augment) is Augment:
            if draws is None or len(draws) != len(batch):
                draws = torch.rand(len(batch), len(batch.grid), device=batch.inputs.device)
            return augmented(augment, batch, to_device(draws, self.device))
        spatial = {"spatial": task.spatial} if isinstance(augment, Augment) else {}
        if (form := batch.form) is None:
            return _in_place_of(batch, augment(*batch.given, **spatial))
        if form.split is None or self.config.keys is not None:
            raise CoarsefineError(
                "An augment of your own takes pairs (inputs, targets). Use coarsefine.Augment, or "
                "augment inside the step."
            )
        return Batch(form.tensors(augment(*batch.given), "what augment returns"), batch.entries)

    def augment_draws(self, label: object, count: int, dims: int) -> Tensor | None:
        """Return `Augment`'s random numbers for a whole batch, however the ranks divide it."""
        if type(self.config.augment) is not Augment:
            return None
        generator = torch.Generator().manual_seed(derive_seed(self.config.seed, "lots", label))
        return torch.rand(count, dims, generator=generator, device="cpu")

    def targets(self, targets: Tensor, task: Task) -> Tensor:
        """Return stored targets as the loss receives them."""
        targets = to_device(targets, self.device)
        return task.cast(targets, self._float_type(targets), self.config.user_loss is not None)

    def cast(self, stored: Batch) -> Batch:
        """Return all but a task's target on the device. Fields and floats get the model's type."""
        tensors = list(stored.tensors)
        for place, (tensor, entry) in enumerate(zip(tensors, stored.entries, strict=True)):
            if place != stored.input_count or stored.form is not None:
                is_whole = entry.kind in ("label map", "shapes", "other") and is_integer(tensor)
                dtype = tensor.dtype if is_whole else self._float_type(tensor)
                tensors[place] = to_device(tensor, self.device).to(dtype)
        return Batch(tuple(tensors), stored.entries)

    def _float_type(self, tensor: Tensor) -> torch.dtype:
        """Return the model's dtype, or for complex values the complex one of that precision."""
        return torch.promote_types(self.dtype, torch.cfloat) if tensor.is_complex() else self.dtype

    def _standardised(self, batch: Batch) -> Batch:
        if self.standardiser is not None:
            batch = batch.with_inputs(self.standardiser(batch.inputs))
        return batch.with_inputs(batch.inputs.nan_to_num(0)) if self.fills_missing else batch


def _in_place_of(batch: Batch, pair: Any) -> Batch:
    """Return what the user's `augment` has made of `batch`."""
    try:
        inputs, targets = pair if isinstance(pair, tuple | list) else ()
        given = {"input": inputs, "target": targets}
        tensors = [given[e.role] if e.key is None else given[e.role][e.key] for e in batch.entries]
    except (ValueError, LookupError, TypeError) as error:
        raise CoarsefineError(
            "augment must return a pair: (inputs, targets), each in the form that it was given."
        ) from error
    return Batch(tuple(tensors), batch.entries)
