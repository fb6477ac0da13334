"""Trains on a schedule that is written out by hand, for the time of a number of ordinary steps.

Each part's step is priced once, against an ordinary step beside it, and the run then goes by
steps. So a busy machine changes a price a little, and the result not at all.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch.optim.lr_scheduler import LambdaLR

import coarsefine as cf
from benchmarks import internals
from benchmarks.internals import LONG_DECAY, coarsened, lr_share
from benchmarks.run_setup import Setup
from benchmarks.scoreboard.runs import load, tuning_for_steps
from benchmarks.scoreboard.workloads import WORKLOADS

PRICING_ROUNDS, PRICING_STEPS = 5, 3


class Part(NamedTuple):
    factor: float
    """How many times coarser its grid is."""
    share: float
    """Of the time."""
    batch_size: int
    window: float = 1
    """How many times shorter than the grid its windows are."""
    frozen: int = 0
    """How many of the first layers with a kernel are frozen, with their norms."""
    lr_factor: float = 1

    @property
    def kind(self) -> str:
        """All that decides the cost of its step."""
        return f"{self.factor:.3g} {self.window:.3g} {self.batch_size} {self.frozen}"


@dataclass(frozen=True)
class Written:
    """The method that trains on `parts`, whose shares are here those of the steps."""

    parts: Sequence[Part]
    parameters: dict[str, int]
    """The number of axes of each of the model's parameters, in order."""

    def plan(self, probe) -> cf.Plan:
        return cf.Plan(self._stage(probe, part) for part in self.parts)

    def _stage(self, probe, part: Part) -> cf.Stage:
        level = probe.full
        if part.factor != 1:
            level = probe.nearest(coarsened(level.grid, part.factor))
        if part.window != 1:
            level = probe.nearest_window(level, coarsened(level.grid, part.window))
        names = list(self.parameters)
        kernels = [place for place, name in enumerate(names) if self.parameters[name] > 1]
        trained = tuple(names[kernels[part.frozen] :]) if part.frozen else ()
        return cf.Stage(
            level, part.share, part.batch_size, lr_factor=part.lr_factor, trained=trained
        )


def scheduler_by_time(timed: Sequence[Part], in_steps: Sequence[Part]):
    """Return Muon's default schedule as a budget of time would run it, for a run by steps."""
    times, steps = (np.cumsum([0, *(part.share for part in parts)]) for parts in (timed, in_steps))

    def share(step: int) -> float:
        return lr_share(float(np.interp(step + 0.5, steps, times / times[-1])), *LONG_DECAY)

    return lambda optimizer: LambdaLR(optimizer, share)


class Bench:
    """Runs schedules on one workload, whose ordinary step is that of `ordinary`."""

    def __init__(self, name: str, setup: Setup, ordinary: Part) -> None:
        self._workload = WORKLOADS[name].shrunk() if setup.tiny else WORKLOADS[name]
        is_deeper = self._workload.baselines["same-optimizer"].is_deeper
        self.loaded = internals.with_network(load(self._workload, setup), is_deeper)
        self._ordinary = ordinary
        self._prices_path = setup.results / "ablation-prices" / f"{name}.json"
        self._rounds = setup.size(PRICING_ROUNDS, tiny=1)

    def in_steps(self, parts: Sequence[Part], ordinary_steps: int) -> list[Part]:
        """Return the parts with the steps that their time buys in place of their shares."""
        prices, total = self._prices(parts), sum(part.share for part in parts)
        steps = [ordinary_steps * part.share / total / prices[part.kind] for part in parts]
        return [part._replace(share=count) for part, count in zip(parts, steps, strict=True)]

    def train(
        self, work: internals.Loaded, seed: int, model, parts: Sequence[Part], **options
    ) -> cf.Run:
        """Train on parts whose shares are numbers of steps."""
        method = Written(parts, {name: p.ndim for name, p in model.named_parameters()})
        tuning = replace(tuning_for_steps(self._workload), layout="channels-last")
        options = {"optimizer": self._workload.optimizer, "tuning": tuning, **options}
        steps, batch_size = round(sum(part.share for part in parts)), parts[-1].batch_size
        return internals.train(
            work, seed, model, method=method, steps=steps, batch_size=batch_size, **options
        )

    def _prices(self, parts: Sequence[Part]) -> dict[str, float]:
        """Return the cost of each kind of step, as a share of an ordinary one."""
        path = self._prices_path
        prices = json.loads(path.read_text()) if path.exists() else {self._ordinary.kind: 1}
        if new := {part.kind: part for part in parts if part.kind not in prices}:
            one_round = [p._replace(share=PRICING_STEPS) for p in (*new.values(), self._ordinary)]
            run = self.train(self.loaded, 0, self.loaded.model(0), one_round * self._rounds)
            stages = run.summary["stages"]
            seconds = [(s["seconds"] - s["resampling_seconds"]) / s["steps"] for s in stages]
            *least, ordinary = (min(seconds[i :: len(one_round)]) for i in range(len(one_round)))
            prices |= {kind: round(s / ordinary, 3) for kind, s in zip(new, least, strict=True)}
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(prices, indent=0, sort_keys=True) + "\n")
        return prices
