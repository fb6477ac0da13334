"""Reviews the coarse stages of `auto`, and gives them up if they do not lead anywhere.

What a model has learned shows in how much lower its loss is with the right targets than with those
of other samples. That needs no knowledge of the loss.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.samples import Batch
from coarsefine.errors import format_shape
from coarsefine.executors.replica import SingleDevice
from coarsefine.grids.level import Level
from coarsefine.runtime.seeds import derive_seed, reseed
from coarsefine.surgery.norms import on_batch_statistics
from coarsefine.surgery.state import state_preserved
from coarsefine.tasks.problem import Problem
from coarsefine.training.stages import Pace, Stint

FIRST_REVIEW, LEAST_STEPS = 0.04, 50
"""The first review waits for this share of the budget and this many steps."""
LAST_REVIEW = 0.4
"""Handovers are reviewed up to this share. Later reviews would cost more and save less."""
FEWEST_BATCHES, MOST_BATCHES, SHUFFLES = 4, 16, 3
SIGNIFICANT, CLEAR = 2.5, 4.0
"""In standard errors."""
LEAST_KEPT = 0.25


@dataclass(frozen=True)
class Finding:
    """Each batch's loss: as it is, with other samples' targets, and at the next level."""

    losses: list[float]
    shuffled: list[float]
    finer: list[float]

    @property
    def taught(self) -> float:
        return _standard_errors(
            [s - own for own, s in zip(self.losses, self.shuffled, strict=True)]
        )

    @property
    def kept(self) -> float:
        """The share of the gain over a constant guess that is left at the next level.

        A calibrated model is about as far above that guess with wrong targets as it is below it
        with the right ones.
        """
        gain = (fmean(self.shuffled) - fmean(self.losses)) / 2
        return 1 - (fmean(self.finer) - fmean(self.losses)) / gain if gain > 0 else 0.0

    @property
    def carried(self) -> float:
        """How surely more than `LEAST_KEPT` is left."""
        batches = zip(self.losses, self.shuffled, self.finer, strict=True)
        return _standard_errors(
            [(1 - LEAST_KEPT) * (s - own) / 2 - (finer - own) for own, s, finer in batches]
        )


class Watch:
    def __init__(self, executor: SingleDevice, problem: Problem, pace: Pace, batch: int) -> None:
        self._executor, self._problem, self._pace = executor, problem, pace
        self._batch = max(2, batch // problem.group.size)

    def is_due(self, stint: Stint) -> bool:
        pace = self._pace
        if not pace.plan[stint.stage].watched or stint.ended or pace.steps(stint) < LEAST_STEPS:
            return False
        if pace.position.reviews:
            return not pace.goes_on(stint) and pace.progress() < LAST_REVIEW
        return pace.progress() >= FIRST_REVIEW

    def review(self, stint: Stint) -> dict[str, Any]:
        """All ranks call it together. Returns the fields of the decision's event."""
        level, finer = (stage.level for stage in self._pace.plan[stint.stage : stint.stage + 2])
        found = self._problem.group.run_on_leader(lambda: self._measure(level, finer))
        self._pace.position.reviews += 1
        here, there = format_shape(level.grid), format_shape(finer.grid)
        text = f"{here} teaches the model, and the handover to {there} keeps enough of that."
        if found.taught < SIGNIFICANT:
            stint.ended = "decision"
            text = f"{here} has taught nothing: the loss is as low with other samples' targets."
        elif found.carried < -SIGNIFICANT:
            stint.ended = "decision"
            text = f"The handover from {here} to {there} loses what was learned."
        return {
            "text": text + " Moving to full resolution." * bool(stint.ended),
            "to_full": bool(stint.ended),
            "loss": fmean(found.losses),
            "shuffled_loss": fmean(found.shuffled),
            "finer_loss": fmean(found.finer),
            "taught": found.taught,
            "kept": found.kept,
        }

    def _measure(self, level: Level, finer: Level) -> Finding:
        """Stops as soon as all is clearly well."""
        model, loss = self._executor.model, self._problem.objective.loss
        found = Finding([], [], [])
        with state_preserved(model), on_batch_statistics(model), torch.no_grad():
            for stored in islice(self._batches(), MOST_BATCHES):
                output, targets = self._outputs(stored, level)
                turns = range(1, min(SHUFFLES + 1, len(targets)))
                others = (_misplaced(targets, turn, level) for turn in turns)
                found.losses.append(loss(output, targets, False).item())
                found.shuffled.append(fmean(loss(output, y, False).item() for y in others))
                found.finer.append(loss(*self._outputs(stored, finer), False).item())
                enough = len(found.losses) >= FEWEST_BATCHES
                if enough and found.taught > CLEAR and found.carried > 0:
                    break
        return found

    def _outputs(self, stored: Batch, level: Level) -> tuple[Any, Tensor]:
        problem, executor = self._problem, self._executor
        inputs, targets = problem.feed.batch(problem.train.restrict(stored, level), problem.task)
        with executor.head.resized_to(level.shape):
            return executor.forward(inputs, level), targets

    def _batches(self) -> Iterator[Batch]:
        """Held-out samples if there are enough, since a model can learn its own by heart."""
        train, val = self._problem.train, self._problem.val
        usable = val and not val.makes_own_batches and val.count >= FEWEST_BATCHES * self._batch
        samples = val if val and usable and not self._problem.task.spatial else train
        seed = derive_seed(self._problem.feed.recipe.seed, "review", self._pace.position.reviews)
        for turn in count():
            reseed(seed, turn)
            yield from (b for b in samples.shuffled(self._batch, seed + turn) if len(b[0]) > 1)


def can_review(problem: Problem) -> bool:
    """A review exchanges targets within a batch."""
    train = problem.train
    own = (train.loader_batch_size or 0) // train.replicas
    return own > 1 if train.makes_own_batches else train.count > 1


def _misplaced(targets: Tensor, turn: int, level: Level) -> Tensor:
    """Other samples' targets. A map is also shifted, since aligned scans have much the same one."""
    halves = [edge // 2 for edge in level.target_grid or ()]
    return targets.roll([turn, *halves], [0, *range(-len(halves), 0)])


def _standard_errors(values: list[float]) -> float:
    """How far their mean is above zero."""
    if not all(map(math.isfinite, values)):
        return 0.0
    return fmean(values) / max(stdev(values) / math.sqrt(len(values)), 1e-30)
