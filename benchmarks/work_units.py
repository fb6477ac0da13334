"""Whether Full-Multiscale saves three quarters of the work, on four tasks and three networks.

The figures come from the stored runs. With --data it first makes those that are missing.

The baseline is the paper's: full resolution, with the sum of all levels' batches. Each other arm
gets a quarter of its work units, and a cell is that arm's PSNR minus the baseline's with the same
seed. Nothing here is timed.
"""

import math
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import NamedTuple

import coarsefine as cf
from benchmarks import internals
from benchmarks.internals import TUNING_SEED
from benchmarks.records import MissingRunError, append_row, markdown_table, read_rows, spread
from benchmarks.run_setup import Setup

PATCHES = {"denoise": 64, "deblur": 64, "inpaint": 64, "super-resolve": 128}
"""Edges of the targets, such that every input has 64 px."""
NETWORKS = {
    "unet": {"widths": [8, 16, 32]},
    "resnet": {"width": 8, "depth": 3},
    "espcn": {"widths": [16, 16]},
}
FIRST_LR = 8e-3
SCORED_SHARE = 6
"""One in so many of the validation patches is scored."""
TINY_SHARE = 100
"""The tiny size has one in so many of the steps."""


class Arm(NamedTuple):
    method: object
    steps: int
    batch_size: int = 1
    """At full resolution."""
    degrades_anew: bool = True
    """If not, coarse inputs are restricted from the degraded ones, as a user's own pairs are."""


BASELINE, CONTROL = "summed batch", "batch of one"
ARMS = {
    BASELINE: Arm(cf.Plain(), 200, 1 + 2 + 4 + 8),
    "published": Arm(cf.FullMultiscale(4, schedule="published"), 1560),
    "adaptive": Arm(cf.FullMultiscale(4), 2600),
    CONTROL: Arm(cf.Plain(), 750),
    "restricted inputs": Arm(cf.FullMultiscale(4), 2600, degrades_anew=False),
}


class Result(NamedTuple):
    work_units: float
    psnr: float


class Case:
    """One task with one network."""

    def __init__(self, task: str, network: str, setup: Setup) -> None:
        self.task, self.network, self._setup = task, network, setup
        self._path = setup.results / "work-units.csv"

    def results(self, arm: str) -> list[Result]:
        """Return each seed's run. Full-Multiscale is not tuned, but takes the control's rate."""
        lr = self.best_lr(BASELINE if arm == BASELINE else CONTROL)
        return [self.result(arm, seed, lr) for seed in self._setup.seeds]

    def best_lr(self, arm: str) -> float:
        """Halve or double the rate until neither helps."""
        if self._setup.tiny:
            return FIRST_LR
        best, last = FIRST_LR, None
        while best != last:
            last = best
            rates = last, last / 2, last * 2
            best = max(rates, key=lambda lr: self.result(arm, TUNING_SEED, lr).psnr)
        return best

    def result(self, arm: str, seed: int, lr: float) -> Result:
        key = {"task": self.task, "network": self.network, "arm": arm}
        key |= {"seed": str(seed), "lr": str(lr), "steps": str(ARMS[arm].steps)}
        for row in read_rows(self._path):
            if key.items() <= row.items():
                return Result(float(row["work_units"]), float(row["psnr"]))
        if self._setup.data is None:
            raise MissingRunError(key)
        result = self._train(ARMS[arm], seed, lr)
        append_row(self._path, key | result._asdict())
        return result

    @cached_property
    def _workload(self) -> internals.Loaded:
        work = internals.load_workload(
            self._setup.dataset("photos"),
            model=self.network,
            model_options=NETWORKS[self.network],
            task=self.task,
            patch=[PATCHES[self.task]],
            optimizer="adamw",
        )
        return internals.with_data(
            work, val=tuple(rows[:][::SCORED_SHARE] for rows in work.data.val)
        )

    def _train(self, arm: Arm, seed: int, lr: float) -> Result:
        tuning = cf.Tuning(threads=1, compile=False, layout="channels-last")
        steps = self._setup.size(arm.steps, tiny=arm.steps // TINY_SHARE)
        options = {"method": arm.method, "steps": steps, "batch_size": arm.batch_size, "lr": lr}
        with nullcontext() if arm.degrades_anew else internals.restricted_inputs():
            try:
                run = internals.train(self._workload, seed, tuning=tuning, **options)
            except cf.DivergedError:
                return Result(math.nan, -math.inf)
        return Result(round(run.summary["work_units"], 1), round(run.metrics["psnr"], 3))


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tasks", nargs="+", choices=PATCHES, default=list(PATCHES))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS)[:4])


def run(setup: Setup, args: Namespace) -> dict:
    found = {task: {} for task in args.tasks}
    for task, networks in found.items():
        for network in args.networks:
            case = Case(task, network, setup)
            networks[network] = {arm: figures(case, arm) for arm in args.arms}
    return found


def figures(case: Case, arm: str) -> dict | None:
    """Return an arm's PSNR, its lead and its least saving in work, or None if it has not run."""
    with suppress(MissingRunError):
        pairs = list(zip(case.results(BASELINE), case.results(arm), strict=True))
        return {
            "psnr": spread([ours.psnr for _, ours in pairs]),
            "lead": spread([ours.psnr - baseline.psnr for baseline, ours in pairs]),
            "saving": min(baseline.work_units / ours.work_units for baseline, ours in pairs),
        }
    return None


def cell(arm: str, found: dict | None) -> str:
    """Return the median and range over the seeds, and any saving in work that is under 4×."""
    if found is None:
        return "not run"
    if arm == BASELINE:
        return f"{found['psnr']['median']:.2f}"
    text = "{median:+.2f} ({least:+.2f} to {most:+.2f})".format(**found["lead"])
    return text if found["saving"] >= 4 else f"{text}, at {found['saving']:.1f}×"


def markdown(found: dict) -> str:
    cases = [(task, *case) for task, networks in found.items() for case in networks.items()]
    rows = [[task, network, *map(cell, arms, arms.values())] for task, network, arms in cases]
    return markdown_table(["Task", "Network", *cases[0][2]], rows)
