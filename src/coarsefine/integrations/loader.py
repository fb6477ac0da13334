"""`CoarseLoader`: the schedule and the handovers for a hand-written loop."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from coarsefine.data.datasets import as_pair
from coarsefine.data.samples import ArraySamples, Batch, window_positions
from coarsefine.errors import CoarsefineError, check_integer
from coarsefine.grids.level import Level
from coarsefine.integrations.levels import Climb, hosted
from coarsefine.methods import Method
from coarsefine.planning.planner import CALIBRATION_SAMPLES
from coarsefine.runtime.seeds import generators_preserved, reseed


class CoarseLoader:
    """Stands in for a `DataLoader`, and gives its batches on ever finer grids.

    It resizes a flattened head and the optimizer's state to match. After each pass the model has
    its full size and full-resolution batch-norm statistics, so it can be evaluated and saved.

    Args:
        loader: Yields `(inputs, targets)`. Its sampler decides the batches as before.
        model: On the device where it will train. The batches are moved there.
        optimizer: The loop's optimizer, or a list of them.
        epochs: The passes over which the levels are spread. Any further ones are at full size.
        method: "progressive", "windows" or "plain", or such an object with options.
        first_epoch: The passes already done, when a run is resumed.
        task: "classify", "regress", "segment" or "field", if the targets do not tell.
        preprocess: What the loop does to the inputs before the model, such as scaling them. It must
            keep their shape.
        cache: Decode a repeatable dataset once, and keep each coarse level.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        model: nn.Module,
        optimizer: torch.optim.Optimizer | list[torch.optim.Optimizer],
        *,
        epochs: int,
        method: str | Method = "progressive",
        first_epoch: int = 0,
        task: str | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
        cache: bool = True,
    ) -> None:
        check_integer("epochs", epochs)
        check_integer("first_epoch", first_epoch, 0)
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
            raise CoarsefineError(f"optimizer must be the loop's own optimizer; got {optimizer!r}.")
        if not isinstance(loader, DataLoader) or not _has_length(loader):
            raise CoarsefineError(
                f"loader must be a DataLoader with a length; got a {type(loader).__name__}."
            )
        wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
        own = model.get_submodule("module") if wrapped else model
        steps = max(1, epochs * len(loader))
        self._climb = Climb(own, optimizers, loader, hosted(method), steps, task, preprocess, cache)
        if wrapped:
            self._climb.refuse_resizing()
        self._loader, self._step = loader, first_epoch * len(loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `sampler` and the rest are the loader's."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Batch]:
        climb, problem = self._climb, self._climb.problem
        cached = isinstance(problem.train, ArraySamples)
        source: Any = self._loader.batch_sampler if cached else self._loader
        try:
            for item in source:
                level = climb.enter(self._step)
                batch = problem.feed.batch(self._at(level, item), problem.task)
                self._step += 1
                with climb.computing(level, batch[0]):
                    yield batch[0].contiguous(), batch[1]
        finally:
            with generators_preserved():
                climb.surface(self._calibration())

    def _at(self, level: Level, item: Any) -> Batch:
        """`item` is the numbers of cached samples, or else a batch."""
        train = self._climb.problem.train
        if isinstance(train, ArraySamples):
            train.cache_levels([level])
            return train.fetch(
                np.array(item), level, window_positions(level, 0, self._step, len(item))
            )
        batch = as_pair(item, "a batch of loader")
        return train.restrict(batch, level, window_positions(level, 0, self._step, len(batch[0])))

    def _calibration(self) -> Iterator[Tensor]:
        problem = self._climb.problem
        size = min(problem.train.count, problem.train.loader_batch_size or 1)
        if isinstance(problem.train, ArraySamples):
            size = min(size, self._loader.batch_size or size)
        reseed(self._step, "calibration")
        batches = problem.train.shuffled(size, self._step)
        for inputs, _ in islice(batches, min(32, -(-CALIBRATION_SAMPLES // size))):
            yield problem.feed.inputs(inputs).contiguous()


def _has_length(loader: DataLoader[Any]) -> bool:
    try:
        len(loader)
    except TypeError:
        return False
    return True
