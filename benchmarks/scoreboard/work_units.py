"""Whether Full-Multiscale saves three quarters of the work, on four tasks and three networks.

python benchmarks/scoreboard/work_units.py         print the table from the stored runs
python benchmarks/scoreboard/work_units.py DATA    also make the runs that are missing

The baseline is the paper's: full resolution, with the sum of all levels' batches. Each other arm
gets a quarter of its work units, and a cell is that arm's PSNR minus the baseline's with the same
seed. Nothing here is timed.
"""

import argparse
import csv
import math
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

from race import SEEDS
from runs import RESULTS, MissingRunError, append_row

import coarsefine as cf
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.comparison.study import TUNING_SEED
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.tasks.restoration.corruption import Corruption

PATH = RESULTS.with_name("work-units.csv")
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

    def __init__(self, task: str, network: str, data: Path | None) -> None:
        self.task, self.network, self._data = task, network, data

    def results(self, arm: str) -> list[Result]:
        """Return each seed's run. Full-Multiscale is not tuned, but takes the control's rate."""
        lr = self.best_lr(BASELINE if arm == BASELINE else CONTROL)
        return [self.result(arm, seed, lr) for seed in SEEDS]

    def best_lr(self, arm: str) -> float:
        """Halve or double the rate until neither helps."""
        best, last = FIRST_LR, None
        while best != last:
            last = best
            rates = last, last / 2, last * 2
            best = max(rates, key=lambda lr: self.result(arm, TUNING_SEED, lr).psnr)
        return best

    def result(self, arm: str, seed: int, lr: float) -> Result:
        key = {"task": self.task, "network": self.network, "arm": arm}
        key |= {"seed": str(seed), "lr": str(lr), "steps": str(ARMS[arm].steps)}
        with suppress(FileNotFoundError), PATH.open(newline="") as file:
            for row in csv.DictReader(file):
                if key.items() <= row.items():
                    return Result(float(row["work_units"]), float(row["psnr"]))
        if self._data is None:
            raise MissingRunError(key)
        result = self._train(ARMS[arm], seed, lr)
        append_row(PATH, key | result._asdict())
        return result

    @cached_property
    def _workload(self):
        model = ModelOptions(model=self.network, model_options=NETWORKS[self.network])
        reading = ReadOptions(task=self.task, patch=[PATCHES[self.task]])
        return assemble(self._data / "photos", model, Recipe(optimizer="adamw"), reading).workload

    def _train(self, arm: Arm, seed: int, lr: float) -> Result:
        work = self._workload
        tuning = cf.Tuning(threads=1, compile=False, layout="channels-last")
        options = {"lr": lr, "seed": seed, "tuning": tuning, "evaluations": 1, "progress": False}
        options |= {"method": arm.method, "steps": arm.steps, "batch_size": arm.batch_size}
        config = TrainConfig.of(work.recipe, **options)
        degraded = Corruption.degraded_anew if arm.degrades_anew else lambda _, batch: batch
        data = replace(work.data, val=tuple(rows[:][::SCORED_SHARE] for rows in work.data.val))
        with (
            patch.object(Corruption, "degraded_anew", degraded),
            warnings.catch_warnings(action="ignore"),
            RunOutput(config) as output,
        ):
            try:
                run = train_model(work.model(seed), data, output.resolved_config(), output)
            except cf.DivergedError:
                return Result(math.nan, -math.inf)
        return Result(round(run.summary["work_units"], 1), round(run.metrics["psnr"], 3))


def cell(case: Case, arm: str) -> str:
    """Return the median and range over the seeds, and any saving in work that is under 4×."""
    try:
        pairs = list(zip(case.results(BASELINE), case.results(arm), strict=True))
    except MissingRunError:
        return "not run"
    if arm == BASELINE:
        return f"{median(baseline.psnr for baseline, _ in pairs):.2f}"
    low, middle, high = sorted(ours.psnr - baseline.psnr for baseline, ours in pairs)
    saving = min(baseline.work_units / ours.work_units for baseline, ours in pairs)
    text = f"{middle:+.2f} ({low:+.2f} to {high:+.2f})"
    return text if saving >= 4 else f"{text}, at {saving:.1f}×"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", nargs="?", type=Path, help="the folder that holds `photos`")
    parser.add_argument("--tasks", nargs="+", choices=PATCHES, default=list(PATCHES))
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS)[:4])
    args = parser.parse_args()
    print(f"| Task | Network | {' | '.join(args.arms)} |\n" + "| --- " * (2 + len(args.arms)) + "|")
    for task in args.tasks:
        for network in args.networks:
            case = Case(task, network, args.data)
            cells = [task, network, *(cell(case, arm) for arm in args.arms)]
            print(f"| {' | '.join(cells)} |", flush=True)
