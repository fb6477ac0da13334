"""From a workload's runs to its ratios. Asking for a run that is missing makes it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from benchmarks.internals import TUNING_SEED, Bounds, search, time_to_reach
from benchmarks.records import MissingRunError
from benchmarks.run_setup import SEEDS
from benchmarks.scoreboard.runs import COMPILED, Job, Result, Runs
from benchmarks.scoreboard.workloads import TINY_SECONDS, Baseline, Setting

RATIO, MOST_RUNGS = 1.5, 3
"""Neighbouring budgets differ by this factor. An arm goes at most so many from its first."""
TIMING_SECONDS = 15.0
LONG_RUN, COMPILED_SECONDS = 300.0, 120.0
"""A baseline that needs this long is also timed with compiled steps, in one run of this length."""
NOISY_SEEDS = 5
"""The number of seeds of a workload that `is_noisy`."""


class Race:
    def __init__(self, runs: Runs) -> None:
        self.runs, self.workload = runs, runs.workload
        self._sign = -1 if self.workload.metric == "mse" else 1
        self.seeds = runs.setup.seeds
        if self.workload.is_noisy:
            self.seeds = runs.setup.size(tuple(range(NOISY_SEEDS)), tiny=self.seeds)
        self._rungs = runs.setup.size(MOST_RUNGS, tiny=0)
        self._timing_seconds = runs.setup.size(TIMING_SECONDS, tiny=TINY_SECONDS)

    def make_runs(self, arms: Sequence[str], seeds: Sequence[int]) -> None:
        """Tune, count the baselines' steps, and then time the arms seed by seed, against drift."""
        seeds = [seed for seed in seeds if seed in self.seeds]
        baselines = [arm for arm in self.workload.baselines if arm in arms]
        for arm in baselines:
            with suppress(MissingRunError):
                self.best_setting(arm)
                if arm == self.workload.target_arm:
                    self.convergence()
                for seed in seeds:
                    self.steps_to_target(arm, seed)
        measure = self.loss_at_equal_time if self.workload.is_noisy else self.seconds_to_target
        for seed in self.seeds if self.workload.is_noisy else seeds:
            for arm in [*baselines, "product"] if "product" in arms else baselines:
                with suppress(MissingRunError):
                    measure(arm, seed)

    def best_setting(self, arm: str) -> Setting:
        """Return the best of a baseline's tries, which run with a seed of their own."""
        return max(
            self._baseline(arm).tries,
            key=lambda one: self._quality(Job.of(arm, TUNING_SEED, one, one.steps)),
        )

    def edges(self, arm: str) -> list[str]:
        """Return the edges of the tried range on which the best setting lies."""
        best, tries = self.best_setting(arm), self._baseline(arm).tries
        settings = [search.Setting(one.lr, one.batch_size) for one in (best, *tries)]
        return list(search.edges(settings[0], settings[1:]))

    def convergence(self) -> dict[int, float]:
        """Return a tuned baseline's quality as its steps double, from which the target is set."""
        best = self.best_setting(arm := self.workload.target_arm)
        steps = [best.steps * 2**n for n in range(self.workload.doublings + 1)]
        return {n: self.runs.result(Job.of(arm, TUNING_SEED, best, n)).quality for n in steps}

    def steps_to_target(self, arm: str, seed: int) -> Bounds:
        best = self.best_setting(arm)
        first = best.steps * self._baseline(arm).first_multiple

        def point(factor: float) -> tuple[float, float]:
            if (steps := round(first * factor)) > best.steps * self._baseline(arm).last_multiple:
                raise MissingRunError("A baseline may stop after ten minutes.")
            return steps, self._quality(Job.of(arm, seed, best, steps))

        return self._cost_of_target(point)

    def seconds_to_target(self, arm: str, seed: int) -> Bounds:
        """A baseline's steps are priced by a short run beside the product's, with the same seed."""

        def point(factor: float) -> tuple[float, float]:
            job = Job(arm, seed, seconds=round(self.workload.first_seconds * factor, 1))
            return self.runs.result(job).seconds, self._quality(job)

        if arm == "product":
            return self._cost_of_target(point)
        steps = self.steps_to_target(arm, seed)
        timing = Job.of(arm, seed, self.best_setting(arm), seconds=self._timing_seconds)
        eager = self._priced(steps, timing)
        if arm not in ("adamw", "same-optimizer") or (eager.low or eager.high) < LONG_RUN:
            return eager
        flags = ", ".join(filter(None, (timing.flags, COMPILED)))
        timing = replace(timing, seed=SEEDS[0], flags=flags, seconds=COMPILED_SECONDS)
        compiled = self._priced(steps, timing)
        return Bounds(min(eager.low, compiled.low), min(eager.high, compiled.high))

    def loss_at_equal_time(self, arm: str, seed: int) -> float:
        seconds = self.workload.first_seconds
        if arm == "product":
            return self.runs.result(Job(arm, seed, seconds=seconds)).loss
        return self.runs.result(Job.of(arm, seed, self.best_setting(arm), seconds=seconds)).loss

    def gain(self, baseline: str, seed: int, arm: str = "product") -> Bounds:
        theirs, ours = (self.seconds_to_target(name, seed) for name in (baseline, arm))
        return Bounds(theirs.low / ours.high, theirs.high / ours.low if ours.low else math.inf)

    def final_grids(self) -> list[str]:
        """Return the grids at which the product's runs ended."""
        return sorted({one.grid for one in self._of_product()})

    def commits(self) -> list[str]:
        """Return the commits with which the product was timed."""
        return sorted({one.commit for one in self._of_product()})

    def _of_product(self) -> list[Result]:
        stored = self.runs.stored().items()
        return [one for job, one in stored if job.arm == "product" and not job.flags]

    def _priced(self, steps: Bounds, timing: Job) -> Bounds:
        timed = self.runs.result(timing)
        step = timed.stage_seconds / timed.steps_taken
        return Bounds(*(n and timed.other_seconds + n * step for n in (steps.low, steps.high)))

    def _cost_of_target(self, point: Callable[[float], tuple[float, float]]) -> Bounds:
        """Run whole schedules, longer or shorter, until two neighbours enclose the target."""
        if self.workload.target is None:
            raise MissingRunError("The target has not been set.")
        target, curve = self._sign * self.workload.target, [point(1)]
        is_reached = curve[0][1] >= target
        with suppress(MissingRunError):  # What has run so far gives a bound.
            for rung in range(1, self._rungs + 1):
                curve.append(point(RATIO ** (-rung if is_reached else rung)))
                if (curve[-1][1] >= target) != is_reached:
                    break
        return time_to_reach(curve, target)

    def _baseline(self, arm: str) -> Baseline:
        return self.workload.baselines[arm]

    def _quality(self, job: Job) -> float:
        quality = self.runs.result(job).quality
        return -math.inf if math.isnan(quality) else self._sign * quality
