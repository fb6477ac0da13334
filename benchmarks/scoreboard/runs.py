"""Single runs of a workload, each kept as a line of a CSV file so that none is ever repeated."""

import csv
import json
import math
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import psutil
import torch
import yaml
from workloads import SIMULATED, Baseline, Setting, Workload

import coarsefine as cf
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.comparison.record import processor
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.cases import open_cases
from coarsefine.data.columns import SampleList
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.runtime.devices import has_bfloat16

RESULTS = Path(__file__).parents[1] / "results" / "scoreboard"
PEER = Path(__file__).with_name("peer.py")
TIMING_STEPS = 400
"""A whole schedule of this length prices the steps of an arm whose steps differ in cost."""
COMPILED = "compiled"
"""As a job's flags, it compiles the steps of a baseline, however short the run."""


@dataclass(frozen=True)
class Job:
    """A baseline with its setting, or the product with none. Its budget is steps or seconds."""

    arm: str
    seed: int
    lr: float = 0.0
    batch_size: int = 0
    crop: int = 0
    flags: str = ""
    steps: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, arm: str, seed: int, setting: Setting, steps: int = 0, seconds: float = 0) -> "Job":
        lr, batch_size, _, crop, flags = setting
        return cls(arm, seed, lr, batch_size, crop, flags, steps, seconds)


@dataclass(frozen=True)
class Result:
    """A run by steps may share the machine, so it has no times."""

    quality: float
    steps_taken: int
    stage_seconds: float = 0.0
    other_seconds: float = 0.0
    """Probing, calibration and all else on the clock that does not grow with the steps."""
    processor: str = ""

    @property
    def seconds(self) -> float:
        return self.stage_seconds + self.other_seconds


class MissingRunError(Exception):
    """A run is needed that has not been made, and is not to be made now."""


class Runs:
    def __init__(
        self,
        name: str,
        workload: Workload,
        data: Path | None,
        units: set[str],
        timm: Path | None = None,
    ) -> None:
        """Missing runs are made from `data` if their budget is in one of `units`."""
        self.workload, self._data, self._units, self._timm = workload, data, units, timm
        self._path = RESULTS / f"{name}.csv"

    def result(self, job: Job) -> Result:
        if job not in (known := self.stored()):
            if ("steps" if job.steps else "seconds") not in self._units:
                raise MissingRunError(job)
            with nullcontext() if job.steps else one_core():
                known[job] = self._train_peer(job) if job.arm == "timm" else self._train(job)
            append_row(self._path, asdict(job) | asdict(known[job]))
            print(job, f"{self.workload.metric} {known[job].quality:.4f}", flush=True)
        return known[job]

    def stored(self) -> dict[Job, Result]:
        """Read the file afresh, since another process may be adding to it."""
        if not self._path.exists():
            return {}
        with self._path.open(newline="") as file:
            return {_parse(Job, row): _parse(Result, row) for row in csv.DictReader(file)}

    def forget_times(self) -> None:
        """Keep only the runs by steps. The times of all arms belong together, so all go."""
        kept = self._path.with_suffix(".partial")
        kept.write_text("")
        for job, result in self.stored().items():
            if job.steps:
                append_row(kept, asdict(job) | asdict(result))
        kept.replace(self._path)

    @cached_property
    def _assembled(self):
        return assembled_workload(self.workload, self._data)

    def _train_peer(self, job: Job) -> Result:
        if self._timm is None:
            raise MissingRunError(job)
        options = f"--lr {job.lr} --batch-size {job.batch_size} --seed {job.seed} {job.flags}"
        options += f" --steps {job.steps or TIMING_STEPS}"
        command = [
            self._timm / ".venv/bin/python",
            PEER,
            self._timm,
            self._data / self.workload.data,
        ]
        printed = subprocess.check_output([*command, *options.split()], text=True)
        run = json.loads(printed.splitlines()[-1])
        result = Result(round(run["accuracy"], 5), run["steps"])
        if job.steps:
            return result
        return replace(result, stage_seconds=round(run["seconds"], 2), processor=_processor())

    def _baseline_options(self, job: Job) -> dict:
        arm = self.workload.baselines.get(job.arm, Baseline([]))
        optimizer = arm.optimizer or ("adamw" if job.arm == "adamw" else self.workload.optimizer)
        options = {"method": "plain", "optimizer": optimizer}
        options |= {"lr": job.lr, "batch_size": job.batch_size}
        if arm.method != "plain":
            options["method"] = {"name": arm.method, **yaml.safe_load(f"{{{job.flags}}}")}
        elif job.crop and self._assembled.recipe.patch:
            slices = self.workload.slices
            options["patch"] = (job.crop, job.crop, slices) if slices else job.crop
        elif job.crop:
            options["method"] = cf.Windows(job.crop)
        return options

    def _train(self, job: Job) -> Result:
        assembled, tuning = self._assembled, cf.Tuning(threads=1)
        options = {} if job.arm == "product" else self._baseline_options(job)
        if job.flags == COMPILED:
            tuning = replace(tuning, compile=True)
        if job.steps:
            tuning = tuning_for_steps(self.workload)
        budget = {"steps": job.steps} if job.steps else {"seconds": job.seconds}
        if not job.steps and isinstance(options.get("method"), dict):
            budget = {"steps": TIMING_STEPS}
        data = assembled.data
        is_sliding = data.val is not None and isinstance(data.val[0], SampleList)
        if only_timed := job.arm != "product" and not job.steps and is_sliding:
            # Sliding over all would outlast the run.
            data = replace(data, val=open_cases(data.val, "val", None)[:1])
        quiet = {"evaluations": 1, "progress": False}
        config = TrainConfig.of(
            assembled.recipe, seed=job.seed, tuning=tuning, **options, **budget, **quiet
        )
        output = RunOutput(config, recovers=job.arm == "product")
        with warnings.catch_warnings(action="ignore"), output:
            try:
                model = assembled.model(job.seed)
                run = train_model(model, data, output.resolved_config(), output)
            except cf.DivergedError:
                return Result(math.nan, 0)
        quality = math.nan if only_timed else round(run.metrics[self.workload.metric], 5)
        result = Result(quality, run.steps)
        if job.steps:
            return result
        in_stages = sum(stage["seconds"] for stage in run.summary["stages"])
        return replace(
            result,
            stage_seconds=round(in_stages, 2),
            other_seconds=round(run.seconds - in_stages, 2),
            processor=_processor(),
        )


def assembled_workload(workload: Workload, data: Path):
    """Return the model, data, loss and augmentation that `coarsefine train` would use."""
    path = (SIMULATED if workload.simulation else data) / workload.data
    if workload.simulation and not path.exists():
        SIMULATED.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, *workload.simulation, "--out", path], check=True)
    model, reading = ModelOptions(model=workload.model), ReadOptions(**workload.reading)
    return assemble(path, model, Recipe(), reading).workload


def tuning_for_steps(workload: Workload) -> cf.Tuning:
    """Timings on a shared machine should not decide how a run by steps computes."""
    has_labels = workload.metric not in ("mse", "psnr")
    mixed = has_labels and has_bfloat16(torch.device("cpu"))
    return cf.Tuning(threads=1, compile=False, mixed_precision=mixed)


@contextmanager
def one_core() -> Iterator[None]:
    """Keep a timed run, with the thread on which it reads ahead, to one core."""
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[:1])
    try:
        yield
    finally:
        process.cpu_affinity(cores)


def append_row(path: Path, row: dict) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def _processor() -> str:
    cpu = torch.device("cpu")
    return processor(cpu) + (", bfloat16" if has_bfloat16(cpu) else "")


def _parse(kind: type, row: dict[str, str]):
    return kind(**{field.name: field.type(row[field.name]) for field in fields(kind)})
