"""Reviews the coarse stages of `auto`, and gives them up if they do not lead anywhere.

What a model has learned shows in how much lower its loss is with the right targets than with those
of other samples. That needs no knowledge of the loss.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from statistics import fmean, stdev
from typing import Any

from coarsefine.data.batch import Batch
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level, level_name
from coarsefine.runtime.clock import now
from coarsefine.runtime.seeds import derive_seed, generators_preserved, reseed
from coarsefine.runtime.torch_compat import tensors_in
from coarsefine.surgery.norms import on_batch_statistics
from coarsefine.tasks.problem import Problem
from coarsefine.training.stages import StageState
from coarsefine.training.state import TrainingState

FIRST_REVIEW, LEAST_STEPS = 0.04, 50
"""The first review waits for this share of the budget and this many steps."""
LAST_REVIEW = 0.4
"""Handovers are reviewed up to this share. Later reviews would cost more and save less."""
FEWEST_BATCHES, MOST_BATCHES, SHUFFLES = 4, 16, 3
MOST_MIXED_BATCHES, MOST_READ = 48, 256
"""A batch with one target throughout shows nothing. If there are such, more others are taken."""
SMALL_PATCHES = 6
"""The fewest in a batch. Two of them lie on rare classes."""
SIGNIFICANT, CLEAR = 2.5, 4.0
"""In standard errors."""
LEAST_KEPT = 0.25
"""The share of its gain that a model must keep on the next finer grid."""
SAME_LOSS, SAME_OUTPUTS = 1e-6, 0.05
"""Losses, and the outputs for different samples, count as the same within these shares."""
REVIEW_SHARE, SHORT_SECONDS = 0.015, 0.3
"""Under a budget of time, reviews may take this share of it, or these seconds if that is more."""


@dataclass(frozen=True)
class Finding:
    """Each batch's loss: as it is, with other samples' targets, and at a finer level."""

    losses: list[float]
    shuffled: list[float]
    finer: list[float]

    @property
    def learning_z_score(self) -> float:
        """By how many standard errors the loss is lower with the right targets."""
        return _standard_errors(
            [s - own for own, s in zip(self.losses, self.shuffled, strict=True)]
        )

    @property
    def retained_share(self) -> float:
        """The share of the gain over a constant guess that is left at the finer level.

        A calibrated model is about as far above that guess with wrong targets as it is below it
        with the right ones.
        """
        gain = (fmean(self.shuffled) - fmean(self.losses)) / 2
        return 1 - (fmean(self.finer) - fmean(self.losses)) / gain if gain > 0 else 0.0

    @property
    def retention_z_score(self) -> float:
        """By how many standard errors more than `LEAST_KEPT` is left."""
        batches = zip(self.losses, self.shuffled, self.finer, strict=True)
        return _standard_errors(
            [(1 - LEAST_KEPT) * (s - own) / 2 - (finer - own) for own, s, finer in batches]
        )


class Reviewer:
    """Decides when a run's stage is reviewed, and ends one that fails."""

    def __init__(self, state: TrainingState) -> None:
        self._problem, self._controller, self._clock = state.problem, state.controller, state.clock
        batch_size = state.evaluator.batch_size // state.problem.group.size
        self._review = Review(state.executor.replica, state.problem, batch_size)
        self._can_decide = True

    def is_due(self, state: StageState) -> bool:
        controller = self._controller
        if not controller.plan[state.stage].reviewed or state.ended or not self._can_decide:
            return False
        if controller.steps(state) < LEAST_STEPS:
            return False
        if controller.position.reviews > 0:
            level, following = (controller.plan[state.stage + n].level for n in (0, 1))
            hands_over = following != level and not controller.continues(state)
            return hands_over and controller.progress() < LAST_REVIEW
        return controller.progress() >= FIRST_REVIEW

    def review(self, state: StageState) -> dict[str, Any] | None:
        """End the stage if it leads nowhere. Return the event's fields, unless there was no time.

        All ranks call it.
        """
        plan, position = self._controller.plan, self._controller.position
        level, ahead = plan[state.stage].level, plan.intended[state.stage + 1 :]
        later = [stage.level for stage in ahead if not stage.refines and stage.level != level]
        with self._clock.phase("reviews"):
            found = self._problem.group.run_on_leader(lambda: self._in_time(level, later))
        position.reviews += 1
        self._can_decide = not (found and found.pop("is_last", False))
        if found and found["to_full"]:
            state.ended = "decision"
        return found

    def _in_time(self, level: Level, later: Sequence[Level]) -> dict[str, Any] | None:
        """Review a level, unless earlier reviews have left too little time."""
        budget, spent = self._problem.config.budget, self._clock.phases["reviews"]
        allowed = max(SHORT_SECONDS, REVIEW_SHARE * budget.amount) if budget.timed else math.inf
        if spent > allowed / 2:
            return None
        return self._review.of(level, later, self._controller.position.reviews, allowed - spent)


class Review:
    """Measures a level on a few batches, and leaves the model as it was."""

    def __init__(self, replica: Replica, problem: Problem, batch_size: int) -> None:
        self._replica, self._problem, self._batch_size = replica, problem, max(2, batch_size)

    def of(
        self, level: Level, later: Sequence[Level], number: int, seconds: float = math.inf
    ) -> dict[str, Any]:
        """Return the fields of the event `decision`.

        `later` has the levels that follow in the plan, and the review's `number` seeds its batches.
        """
        if self._problem.objective.step is not None:
            later = ()  # Its loss may have another size on each grid, as a sum over cells has.
        finer, found = later[0] if later else level, Finding([], [], [])
        if not self._measure(found, level, finer, number, seconds):
            text = "The loss does not depend on the targets, so there is nothing to review."
            return {"text": text, "to_full": False, "is_last": True}
        if len(found.losses) < FEWEST_BATCHES:
            text = "Too few samples differ in their targets to review."
            return {"text": text, "to_full": False, "is_last": not found.losses}
        here, there = (level_name(one.grid, one.window) for one in (level, finer))
        fault = None
        # A review that ran out of time has fewer batches, and so a smaller score.
        if found.learning_z_score < SIGNIFICANT * math.sqrt(
            min(1, len(found.losses) / MOST_BATCHES)
        ):
            fault = f"{here} has taught nothing: the loss is as low with other samples' targets."
        elif found.retention_z_score < -SIGNIFICANT:
            fault = f"The handover from {here} to {there} loses what was learned."
        handover = f", and the handover to {there} keeps enough of that" if later else ""
        is_well = f"{here} teaches the model{handover}."
        return {
            "text": f"{fault} Moving to full resolution." if fault else is_well,
            "to_full": fault is not None,
            "loss": fmean(found.losses),
            "shuffled_loss": fmean(found.shuffled),
            "finer_loss": fmean(found.finer),
            "taught": found.learning_z_score,
            "kept": found.retained_share,
        }

    def _measure(
        self, found: Finding, level: Level, finer: Level, number: int, seconds: float
    ) -> bool:
        """Add the losses of more and more batches, until all is clearly well or it is enough.

        Return whether the loss depends on the targets at all, which a contrastive one may not.
        """
        deadline = now() + seconds

        has_step = self._problem.objective.step is not None

        def loss(output: Any, batch: Batch, at: Level) -> float:
            if has_step:  # It has to run anew for other targets, with the same random numbers.
                with generators_preserved():
                    output = self._output(batch, at)
            return self._replica.loss(output, batch, at, training=False).item()

        def forward(stored: Batch, at: Level) -> tuple[Any, Batch]:
            batch = self._problem.prepare(stored, at)
            return None if has_step else self._output(batch, at), batch

        model = self._replica.model
        with self._replica.trial_step(no_grad=True), on_batch_statistics(model):
            most = MOST_BATCHES
            for stored, at_finer in islice(self._at_levels(level, finer, number), MOST_READ):
                # Where a class is rare, most of what is known comes from few samples.
                if not _has_mixed_targets(stored):
                    most = MOST_MIXED_BATCHES
                    if not found.losses and now() > deadline:
                        break
                    continue
                output, batch = forward(stored, level)
                shifts = range(1, min(SHUFFLES + 1, len(batch)))
                wrong = (_with_wrong_targets(batch, shift, level) for shift in shifts)
                found.losses.append(loss(output, batch, level))
                found.shuffled.append(fmean(loss(output, other, level) for other in wrong))
                is_same = math.isclose(found.losses[-1], found.shuffled[-1], rel_tol=SAME_LOSS)
                if is_same and len(found.losses) == 1 and (has_step or _differs_by_sample(output)):
                    return False
                there = loss(*forward(at_finer, finer), finer) if finer != level else None
                found.finer.append(found.losses[-1] if there is None else there)
                enough = len(found.losses) >= FEWEST_BATCHES
                if enough and found.learning_z_score > CLEAR and found.retention_z_score > 0:
                    break
                if len(found.losses) >= most or (enough and now() > deadline):
                    break
        return True

    def _output(self, batch: Batch, level: Level) -> Any:
        with self._replica.head.resized_to(level.shape):
            return self._replica.forward(batch, level, training=True)

    def _at_levels(self, level: Level, finer: Level, number: int) -> Iterator[tuple[Batch, Batch]]:
        """Yield the same samples at both levels. A level with windows is always the last."""
        problem = self._problem
        if level.window is None or problem.train.makes_own_batches:
            return ((batch.at(level), batch.at(finer)) for batch in self._batches(number))
        seed = derive_seed(problem.config.seed, "review", number)
        size = max(self._batch_size, SMALL_PATCHES)
        return ((batch, batch) for batch in problem.train.stream(level, size, seed, 0))

    def _batches(self, number: int) -> Iterator[Batch]:
        """Yield held-out samples if there are enough, since a model can learn its own by heart."""
        problem, size = self._problem, self._batch_size
        samples, val = problem.train, problem.val
        if val and not (val.makes_own_batches or problem.task.is_dense):
            samples = val if val.count >= FEWEST_BATCHES * size else samples
        seed = derive_seed(problem.config.seed, "review", number)
        for epoch in count():
            reseed(seed, epoch)
            if epoch * samples.count >= MOST_BATCHES * size:  # More of the same would add nothing.
                samples = problem.train
            yield from (batch for batch in samples.shuffled(size, seed + epoch) if len(batch) > 1)


def can_review(problem: Problem) -> bool:
    """Return whether a batch has two or more samples, between which to exchange targets."""
    train = problem.train
    if train.entries[-1].role != "target":
        return False
    if train.is_repeatable and not problem.task.spatial and train.entries[0].form is None:
        first = train.peek(1).targets
        if all((chunk == first).all() for chunk in train.all_targets()):
            return False  # They only stand in for targets.
    if train.makes_own_batches:
        return (train.loader_batch_size or 0) // train.replicas > 1
    return train.largest_batch > 1


def _has_mixed_targets(batch: Batch) -> bool:
    return not all((x == x[:1]).all() for x in batch.tensors[batch.input_count :])


def _differs_by_sample(output: Any) -> bool:
    """Return whether the model tells samples apart. One that does not is indifferent to targets."""
    rows = [x.float().flatten(1) for x in tensors_in(output) if x.ndim > 1 and not x.is_complex()]
    return any(x.std(0).mean() > SAME_OUTPUTS * x.abs().mean() for x in rows)


def _with_wrong_targets(batch: Batch, shift: int, level: Level) -> Batch:
    """Give each sample another's targets. A map is also shifted, as aligned scans look alike."""
    tensors = list(batch.tensors)
    for place, entry in enumerate(batch.entries[batch.input_count :], batch.input_count):
        halves = [edge // 2 for edge in (not entry.is_ragged and entry.grid_at(level)) or ()]
        tensors[place] = tensors[place].roll([shift, *halves], [0, *range(-len(halves), 0)])
    return Batch(tuple(tensors), batch.entries)


def _standard_errors(values: list[float]) -> float:
    """Return by how many standard errors their mean is above zero."""
    if not all(map(math.isfinite, values)):
        return 0.0
    return fmean(values) / max(stdev(values) / math.sqrt(len(values)), 1e-30)
