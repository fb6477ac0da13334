"""Which runs a comparison needs next, given those that are done, and what they add up to."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

from coarsefine.comparison.search import Setting, beyond_both_ends, edges
from coarsefine.comparison.speedup import (
    Bounds,
    is_plateau,
    median,
    multiples_to_try,
    time_to_reach,
)

TUNING_SEED = 1000
"""It differs from the measured seeds, so that a lucky try is not counted again as a result."""
ADAMW_ARM = "plain-adamw"
"""The baseline of the total gain, where the other arms have Muon."""
COARSE_ARM = "plain-at-"
"""With a factor, the label of a baseline that stays on that grid, as an expert's script would."""


@dataclass(frozen=True)
class Arm:
    """One method of a comparison, with the settings among which it is tuned."""

    method: dict[str, Any]
    tries: list[Setting]
    tuning_seconds: float
    ladder: list[float] | None = None
    """For a baseline, the budgets it may be run at, as multiples of the methods' budget."""
    widening: int = 0
    """How many further settings it may try."""
    batch_sizes: range = range(1, 2**31)
    """Those that a further setting may have."""


@dataclass(frozen=True)
class Trial:
    """One training run of an arm, with a budget in seconds."""

    arm: str
    budget: float
    seed: int
    lr: float
    batch_size: int


@dataclass
class Study:
    """The arms of a comparison and the results of its finished trials."""

    arms: dict[str, Arm]
    seconds: float
    seeds: list[int]
    metric: str
    higher_is_better: bool
    usual: dict[str, Setting] = field(default_factory=dict)
    """Each method's setting from which its tries start."""
    results: dict[Trial, dict[str, Any]] = field(default_factory=dict)

    def ready_trials(self) -> list[Trial]:
        """Return the trials that can run now, longest first. A complete study has none."""
        trials = [trial for name in self.arms for trial in self._tuning_trials(name)]
        for seed in self.seeds:
            trials += [t for name in self.arms if (t := self._trial(name, seed))]
        trials += [search[0] for search in self._searches()]
        waiting = [trial for trial in dict.fromkeys(trials) if trial not in self.results]
        return sorted(waiting, key=lambda trial: -trial.budget)

    def speculative_trials(self) -> list[Trial]:
        """Return trials that may be wanted later. Idle workers run them for a steady load."""
        return list(dict.fromkeys(trial for search in self._searches() for trial in search[1:]))

    def _searches(self) -> Iterator[list[Trial]]:
        """Yield, for each speed-up not yet bracketed, the baseline trials to try, best first."""
        for seed, (baseline, name) in product(self.seeds, self._pairs()):
            method_done, baseline_done = self._finished(name, seed), self._finished(baseline, seed)
            if 1 in method_done and 1 in baseline_done:
                qualities = {m: self._quality(trial) for m, trial in baseline_done.items()}
                ladder = self.arms[baseline].ladder or []
                multiples = multiples_to_try(ladder, qualities, self._quality(method_done[1]))
                if trials := [t for m in multiples if (t := self._trial(baseline, seed, m))]:
                    yield trials

    def cost(self) -> tuple[float, float]:
        """Return the least and the most seconds of training that are still to do.

        A baseline that a widened search gets off a plateau has to be measured again, on top.
        """
        tuning = [trial for name in self.arms for trial in self._tuning_trials(name)]
        least = sum(trial.budget for trial in tuning if trial not in self.results)
        optional = 0.0
        for name, arm in self.arms.items():
            if len(arm.tries) > 1:
                further = len(arm.tries) + arm.widening - len(self._tries(name))
                optional += further * arm.tuning_seconds
            for seed in self.seeds:
                done = self._finished(name, seed)
                if 1 not in done:
                    least += self.seconds
                optional += self.seconds * sum(m for m in arm.ladder or [] if m not in done)
        return least, least + optional

    def report(self) -> dict[str, Any]:
        """Return each arm's chosen setting and quality, each speed-up, and notes."""
        arms = {}
        for name, arm in self.arms.items():
            setting = self._best_setting(name)
            assert setting is not None
            curve: dict[float, list[Trial]] = {}
            for seed in self.seeds:
                for multiple, trial in self._finished(name, seed).items():
                    curve.setdefault(multiple, []).append(trial)
            arms[name] = {
                "method": arm.method,
                **asdict(setting),
                "tries": len(self._tries(name)),
                "budgets": [self._budget_summary(curve[multiple]) for multiple in sorted(curve)],
            }
        ratios = [self._speedup(name, baseline) for baseline, name in self._pairs()]
        method_gain = {entry["method"]: entry for entry in ratios if entry["over"] == "plain"}
        total_gain = {entry["method"]: entry for entry in ratios if entry["over"] == ADAMW_ARM}
        fixed = [e for e in ratios if e["over"] == "plain" or e["over"].startswith(COARSE_ARM)]
        by_speedup = sorted(fixed, key=lambda entry: -entry["speedup"])
        return {
            "arms": arms,
            "speedups": [entry for entry in ratios if entry["over"] != ADAMW_ARM],
            "total_gain": total_gain or method_gain,
            "method_gain": method_gain,
            "expert_gain": {entry["method"]: entry for entry in by_speedup},
            "notes": self._notes(),
        }

    def _pairs(self) -> list[tuple[str, str]]:
        """Return the names of each baseline with those of each other method."""
        baselines = [name for name, arm in self.arms.items() if arm.ladder is not None]
        return [(b, name) for b in baselines for name in self.arms if name not in baselines]

    def _tries(self, name: str) -> list[Setting]:
        """Return an arm's tries, with the further ones that the results so far call for.

        Looking for a plateau asks for the methods' tries in turn, but methods are never widened.
        """
        arm = self.arms[name]
        tries = list(arm.tries)
        while len(tries) < len(arm.tries) + arm.widening and (best := self._best_of(name, tries)):
            further = [s for s in edges(best, tries).values() if s.batch_size in arm.batch_sizes]
            if self._all_diverged(name, tries):
                further = beyond_both_ends(best, tries)[:1]
            if not further and self._is_on_plateau(name, best):
                further = beyond_both_ends(best, tries)
            if not further:
                break
            tries += further[: len(arm.tries) + arm.widening - len(tries)]
        return tries

    def _tuning_trials(self, name: str, tries: list[Setting] | None = None) -> list[Trial]:
        tries, seconds = tries or self._tries(name), self.arms[name].tuning_seconds
        if len(tries) == 1:
            return []
        return [Trial(name, seconds, TUNING_SEED, s.lr, s.batch_size) for s in tries]

    def _best_of(self, name: str, tries: list[Setting]) -> Setting | None:
        """Return the best of an arm's `tries`, or None until all have run."""
        trials = self._tuning_trials(name, tries)
        if not trials:
            return tries[0]
        if any(trial not in self.results for trial in trials):
            return None
        best = max(trials, key=self._quality)
        return Setting(best.lr, best.batch_size)

    def _all_diverged(self, name: str, tries: list[Setting]) -> bool:
        trials = self._tuning_trials(name, tries)
        return bool(trials) and all(self._quality(trial) == -math.inf for trial in trials)

    def _best_setting(self, name: str) -> Setting | None:
        return self._best_of(name, self._tries(name))

    def _trial(
        self, name: str, seed: int, multiple: float = 1, setting: Setting | None = None
    ) -> Trial | None:
        """Return a measured trial, by default with the arm's best setting once that is known."""
        if (setting := setting or self._best_setting(name)) is None:
            return None
        return Trial(name, self.seconds * multiple, seed, setting.lr, setting.batch_size)

    def _finished(self, name: str, seed: int, setting: Setting | None = None) -> dict[float, Trial]:
        """Return an arm's finished trials with `seed`, by budget multiple."""
        multiples = [1, *(self.arms[name].ladder or [])]
        trials = {m: self._trial(name, seed, m, setting) for m in multiples}
        return {multiple: trial for multiple, trial in trials.items() if trial in self.results}

    def _is_on_plateau(self, baseline: str, setting: Setting) -> bool:
        """Return whether, with most seeds, more time brings a baseline no nearer to a method.

        It may still get there at last, as when it leaves a plateau by chance.
        """
        ladder, stalled = self.arms[baseline].ladder, 0
        if not ladder:
            return False
        methods = [name for other, name in self._pairs() if other == baseline]
        for seed in self.seeds:
            done = self._finished(baseline, seed, setting)
            goals = [self._quality(t) for m in methods for t in self._finished(m, seed).values()]
            curve = {multiple: self._quality(trial) for multiple, trial in done.items()}
            if not goals or 1 not in curve or multiples_to_try(ladder, curve, max(goals)):
                continue
            if is_plateau(list(curve.items()), max(goals)):
                stalled += 1
        return stalled > len(self.seeds) / 2

    def _quality(self, trial: Trial) -> float:
        """Return the metric, signed so that more is better. It is -inf for a diverged run."""
        value = (self.results[trial]["metrics"] or {}).get(self.metric)
        if value is None or not math.isfinite(value):
            return -math.inf
        return float(value if self.higher_is_better else -value)

    def _budget_summary(self, trials: list[Trial]) -> dict[str, Any]:
        sign = 1 if self.higher_is_better else -1
        values = [sign * self._quality(trial) for trial in trials]
        return {
            "budget": trials[0].budget,
            "seconds": statistics.median(self.results[trial]["seconds"] for trial in trials),
            "seeds": [trial.seed for trial in trials],
            "values": values,
            "median": statistics.median(values),
        }

    def _speedup(self, name: str, baseline: str) -> dict[str, Any]:
        entry = {"method": name, "over": baseline, **self._ratio(name, baseline, "seconds")}
        if all("work_units" in result for result in self.results.values() if result["metrics"]):
            entry["in_work_units"] = self._ratio(name, baseline, "work_units")
        return entry

    def _ratio(self, name: str, baseline: str, cost: str) -> dict[str, Any]:
        """Return the speed-up in `cost`, comparing the method and the baseline seed by seed."""
        ratios = []
        for seed in self.seeds:
            method_trial = self._finished(name, seed)[1]
            curve = [
                (self.results[trial][cost], self._quality(trial))
                for trial in self._finished(baseline, seed).values()
                if cost in self.results[trial]
            ]
            quality = self._quality(method_trial)
            if quality == -math.inf:
                ratios.append(Bounds(0.0, 0.0))
            else:
                ratios.append(time_to_reach(curve, quality).over(self.results[method_trial][cost]))
        value, kind = median(ratios).figure()
        seeds = [dict(zip(("speedup", "kind"), ratio.figure(), strict=True)) for ratio in ratios]
        return {"speedup": value, "kind": kind, "seeds": seeds}

    def _notes(self) -> list[str]:
        notes = []
        if any(len(arm.tries) == 1 for arm in self.arms.values()):
            notes.append("Each arm had one setting: nothing was tuned in this comparison.")
        for name in self.arms:
            best = self._best_setting(name)
            assert best is not None
            for edge, beyond in edges(best, self._tries(name)).items():
                # A method's default tries have two batch sizes, so one of them is always an edge.
                if self.arms[name].ladder is not None or beyond.lr != best.lr:
                    notes.append(f"{name} did best at the {edge} tried. Try further.")
            if self._all_diverged(name, self._tries(name)):
                notes.append(
                    f"{name} diverged in every try, so a speed-up that involves it means nothing. "
                    "Give it lower learning rates."
                )
            if self._is_on_plateau(name, best):
                notes.append(
                    f"{name} is on a plateau: more time brings it hardly any nearer, so a speed-up "
                    "over it says little. Give it other tries or a longer ladder."
                )
        failed = {
            t.arm for t in self.results if t.seed in self.seeds and self._quality(t) == -math.inf
        }
        warned = [f"{t.arm}: {w}" for t, result in self.results.items() for w in result["warnings"]]
        notes += dict.fromkeys(warned)
        return notes + [f"{name} diverged in a measured run." for name in sorted(failed)]
