"""`CoarseLoader`: the schedule and the handovers for a hand-written loop."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.data.mappings import with_keys
from coarsefine.data.structure import as_batch
from coarsefine.errors import CoarsefineError, check_integer
from coarsefine.grids.level import Level
from coarsefine.integrations.external_loop import ExternalLoop, supported_method
from coarsefine.plans import Method
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.training.evaluation import CALIBRATION_SAMPLES, MOST_CALIBRATION_BATCHES


class CoarseLoader:
    """Stands in for a `DataLoader`, and gives its batches on ever finer grids.

    It resizes a flattened head and the optimizer's state to match. After each pass the model has
    its full size and full-resolution batch-norm statistics, so it can be evaluated and saved.

    Args:
        loader: Yields `(inputs, targets)`, each a tensor, a tuple or a dict. Its sampler decides
            the batches as before. Lists of images and of dicts, as for torchvision's detectors,
            are taken as they are.
        model: On the device where it will train. The batches are moved there.
        optimizer: The loop's optimizer, or a list of them.
        epochs: The passes over which the levels are spread. Any further ones are at full size.
        steps: The batches over which they are spread, in place of `epochs`.
        method: "progressive", "auto", "windows" or "plain", or such an object with options.
        first_epoch: The passes already done, when a run is resumed.
        task: "classify", "regress", "segment" or "field", if the targets do not tell.
        preprocess: What the loop does to the inputs before the model, such as scaling them. It must
            keep their shape.
        cache: Decode a repeatable dataset once, and keep each coarse level.
        loss: The loop's loss, as in `fit`. With it, "auto" gives up a grid that teaches nothing.
            That needs one rank and no `preprocess`.
        step: What the loop does to get its loss, as in `fit`. With it, batches may have any
            structure. It is only called to plan and to calibrate batch norm.
        average: A moving average of the model that the loop updates, such as an `AveragedModel`.
        keys: As in `fit`. The loop is then given the pair `(inputs, targets)`.
        kinds: As in `fit`.
        periodic: As in `fit`.
        keep_axes: As in `fit`.
        pretrained: As in `fit`. It affects the levels, since the optimizer is the loop's own.
        patch: As in `fit`. A batch then has one random patch of each of its samples.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        model: nn.Module,
        optimizer: torch.optim.Optimizer | list[torch.optim.Optimizer],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        method: str | Method = "progressive",
        first_epoch: int = 0,
        task: str | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
        cache: bool = True,
        loss: Callable[..., Tensor] | None = None,
        step: Callable[..., Any] | None = None,
        average: nn.Module | None = None,
        keys: tuple[Any, Any] | None = None,
        kinds: Mapping[str, str] | None = None,
        periodic: bool | Sequence[int] | None = None,
        keep_axes: int | Sequence[int] | None = None,
        pretrained: bool | None = None,
        patch: int | Sequence[int] | None = None,
    ) -> None:
        if (epochs is None) == (steps is None):
            raise CoarsefineError("Give one of epochs and steps, to spread the levels over.")
        recipe = Recipe(
            task=task,
            loss=loss,
            step=step,
            keep_axes=keep_axes,
            keys=keys,
            kinds=kinds,
            periodic=periodic,
            pretrained=pretrained,
            patch=patch,
        )
        check_integer("first_epoch", first_epoch, 0)
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
            raise CoarsefineError(f"optimizer must be the loop's own optimizer; got {optimizer!r}.")
        if not isinstance(loader, DataLoader) or not _has_length(loader):
            raise CoarsefineError(
                f"loader must be a DataLoader with a length; got a {type(loader).__name__}."
            )
        wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
        network = model.get_submodule("module") if wrapped else model
        loader = with_keys(loader, recipe.keys if step is None else None, None)
        if epochs is not None:
            steps = max(1, check_integer("epochs", epochs) * len(loader))
        steps, averages = check_integer("steps", steps), [] if average is None else [average]
        self._loop = ExternalLoop(
            network,
            optimizers,
            loader,
            supported_method(method),
            steps,
            preprocess,
            recipe,
            averages,
            cache,
        )
        if wrapped:
            self._loop.refuse_resizing()
            self._loop.leave_out_reviews()  # The ranks might not agree on one.
        self._loader, self._step = loader, first_epoch * len(loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `sampler` and the rest are the loader's."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        loop, problem = self._loop, self._loop.problem
        source: Any = (
            self._loader if problem.train.makes_own_batches else self._loader.batch_sampler
        )
        try:
            for item in source:
                level = loop.begin_step(self._step)
                batch = problem.prepare(self._batch_at(level, item), level)
                self._step += 1
                with loop.computing(level, batch.inputs):
                    yield batch.map_inputs(Tensor.contiguous).given
        finally:
            with generators_preserved():
                loop.restore_full_size(self._calibration_batches())

    def _batch_at(self, level: Level, item: Any) -> Batch:
        """Return a batch at `level`. `item` is a batch, or else the numbers of its samples."""
        train, seen = self._loop.problem.train, self._step * (self._loader.batch_size or 1)
        if train.makes_own_batches:
            form, origin = train.entries[0].form, "a batch of loader"
            tensors = form.tensors(item, origin) if form else as_batch(item, origin, True).tensors
            batch = Batch(tensors, train.entries)
            return batch.at(level, train.positions(level, 0, seen, len(batch)))
        train.cache_levels([level])
        return train.draw(np.array(item), level, 0, seen)

    def _calibration_batches(self) -> Iterator[Batch]:
        problem = self._loop.problem
        size = min(problem.train.count, problem.train.loader_batch_size or 1)
        if not problem.train.makes_own_batches:
            size = min(size, self._loader.batch_size or size)
        reseed(self._step, "calibration")
        count = min(MOST_CALIBRATION_BATCHES, math.ceil(CALIBRATION_SAMPLES / size))
        for stored in islice(problem.train.shuffled(size, self._step), count):
            yield problem.preprocessor.inputs(stored).map_inputs(Tensor.contiguous)


def _has_length(loader: DataLoader[Any]) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True
