"""Single runs of a workload, each kept as a line of a CSV file so that none is ever repeated."""

import json
import math
import pickle
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import psutil
import torch
import yaml

import coarsefine as cf
from benchmarks import detection, internals
from benchmarks.launching import start_ranks
from benchmarks.records import MissingRunError, append_row, read_rows
from benchmarks.run_setup import PACKAGE, Setup
from benchmarks.scoreboard.workloads import Baseline, Setting, Workload

UNITS = ("steps", "seconds")
COMPILED = "compiled"
"""Among a job's flags, it compiles the steps of a baseline, however short the run."""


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
    grid: str = ""
    """The one at which the run ended."""
    loss: float = math.nan
    """On the held-out samples."""
    commit: str = ""
    """Of a timed run: the last that had changed the package."""

    @property
    def seconds(self) -> float:
        return self.stage_seconds + self.other_seconds


class Runs:
    def __init__(
        self,
        name: str,
        workload: Workload,
        setup: Setup,
        units: Collection[str] = (),
        timm: Path | None = None,
    ) -> None:
        """Missing runs are made if their budget is in one of `units`."""
        self.workload = workload.shrunk() if setup.tiny else workload
        self.setup, self._units, self._timm = setup, units, timm
        self._path = setup.results / "scoreboard" / f"{name}.csv"

    def result(self, job: Job) -> Result:
        if job not in (known := self.stored()):
            if ("steps" if job.steps else "seconds") not in self._units:
                raise MissingRunError(job)
            known[job] = self._make(job)
            append_row(self._path, asdict(job) | asdict(known[job]))
            print(job, f"{self.workload.metric} {known[job].quality:.4f}", flush=True)
        return known[job]

    def stored(self) -> dict[Job, Result]:
        """Read the file afresh, since another process may be adding to it."""
        return {_parse(Job, row): _parse(Result, row) for row in read_rows(self._path)}

    def forget_times(self) -> None:
        """Keep only the runs by steps. The times of all arms belong together, so all go."""
        if not self._path.exists():
            return
        kept = self._path.with_suffix(".partial")
        kept.write_text("")
        for job, result in self.stored().items():
            if job.steps:
                append_row(kept, asdict(job) | asdict(result))
        kept.replace(self._path)

    @cached_property
    def _loaded(self) -> internals.Loaded:
        return load(self.workload, self.setup)

    def _make(self, job: Job) -> Result:
        ranks = self.workload.baselines.get(job.arm, Baseline([])).ranks
        if ranks > 1 and not job.steps:
            return self._train_on_ranks(job, ranks)
        with nullcontext() if job.steps else one_core():
            return self._train_timm(job) if job.arm == "timm" else self.train(job)

    def _train_on_ranks(self, job: Job, ranks: int) -> Result:
        self.setup.dataset(self.workload.data)  # Or every rank would generate it.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job").write_bytes(pickle.dumps((self.workload, self.setup, job)))
            start_ranks(ranks, "benchmarks.scoreboard.on_ranks", folder).check_returncode()
            return pickle.loads(Path(folder, "result").read_bytes())

    def _train_timm(self, job: Job) -> Result:
        if self._timm is None:
            raise MissingRunError(job)
        options = f"--lr {job.lr} --batch-size {job.batch_size} --seed {job.seed} {job.flags}"
        options += f" --steps {job.steps or self.workload.timing_steps}"
        program = self._timm / ".venv/bin/python", "-m", "benchmarks.peers.timm_run"
        command = *program, self._timm, self.setup.dataset(self.workload.data), *options.split()
        printed = subprocess.check_output(command, cwd=PACKAGE.parent, text=True)
        run = json.loads(printed.splitlines()[-1])
        result = Result(round(run["accuracy"], 5), run["steps"])
        if job.steps:
            return result
        seconds = round(run["seconds"], 2)
        return replace(result, stage_seconds=seconds, processor=internals.cpu_name())

    def _baseline_options(self, job: Job) -> dict:
        arm = self.workload.baselines.get(job.arm, Baseline([]))
        optimizer = arm.optimizer or ("adamw" if job.arm == "adamw" else self.workload.optimizer)
        options = {"method": "plain", "optimizer": optimizer}
        options |= {"lr": job.lr, "batch_size": job.batch_size}
        if arm.resolution != "full":
            options["resolution"] = _flags(job).get("resolution", arm.resolution)
        if arm.method != "plain":
            options["method"] = {"name": arm.method, **_flags(job)}
        elif job.crop and self._loaded.recipe.patch:
            slices = _flags(job).get("slices", self.workload.slices)
            options["patch"] = (job.crop, job.crop, slices) if slices else job.crop
        elif job.crop:
            options["method"] = cf.Windows(job.crop)
        return options

    def train(self, job: Job) -> Result:
        """Make a run in this process, and store nothing."""
        work, tuning = self._loaded, cf.Tuning(threads=1)
        is_product = job.arm == "product"
        options = self.workload.product_options if is_product else self._baseline_options(job)
        if (arm := self.workload.baselines.get(job.arm)) and arm.method == "plain":
            widths = {name: x for name, x in _flags(job).items() if name == "widths"}
            work = internals.with_network(work, arm.is_deeper, **widths)
        if factor := _flags(job).get("shrink"):
            work = internals.with_shrunk_inputs(work, factor)
        if COMPILED in _flags(job):
            tuning = replace(tuning, compile=True)
        if job.steps:
            tuning = tuning_for_steps(self.workload)
        budget = {"steps": job.steps} if job.steps else {"seconds": job.seconds}
        if not job.steps and isinstance(options.get("method"), dict):
            budget = {"steps": self.workload.timing_steps}
        short = internals.with_short_validation(work)
        if only_timed := not is_product and not job.steps and short is not None:
            work = short  # Sliding over all samples would outlast the run.
        try:
            run = internals.train(
                work, job.seed, recovers=is_product, tuning=tuning, **options, **budget
            )
        except cf.DivergedError:
            return Result(math.nan, 0)
        quality = math.nan if only_timed else round(run.metrics[self.workload.metric], 5)
        loss = math.nan if only_timed else round(run.metrics["loss"], 5)
        result = Result(quality, run.steps, grid=grid_text(run.summary["resolution"]), loss=loss)
        if job.steps:
            return result
        in_stages = sum(stage["seconds"] for stage in run.summary["stages"])
        return replace(
            result,
            stage_seconds=round(in_stages, 2),
            other_seconds=round(run.seconds - in_stages, 2),
            processor=internals.cpu_name(),
            commit=last_commit(),
        )


def load(workload: Workload, setup: Setup) -> internals.Loaded:
    read = detection.blood if workload.data == "blood" else internals.load_workload
    work = read(setup.dataset(workload.data), **workload.options)
    return internals.with_first_samples(work, workload.samples) if workload.samples else work


def last_commit() -> str:
    """Return the last commit that changed the package's source, or nothing outside a clone."""
    command = "git", "log", "-1", "--format=%h", "--", "src"
    return subprocess.run(
        command, cwd=PACKAGE.parent, capture_output=True, text=True
    ).stdout.strip()


def tuning_for_steps(workload: Workload) -> cf.Tuning:
    """Timings on a shared machine should not decide how a run by steps computes."""
    if torch.cuda.is_available():  # Its rounding is watched, and refined where it matters.
        return cf.Tuning(threads=1, compile=False)
    has_labels = workload.metric not in ("mse", "psnr")
    mixed = has_labels and internals.cpu_has_bfloat16()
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


def _flags(job: Job) -> dict:
    return yaml.safe_load(f"{{{job.flags}}}")


def grid_text(resolution: dict | None) -> str:
    if resolution is None:
        return "full"
    refined = ", refined" if resolution["refiner"] else ""
    return f"1/{max(resolution['factors']):.2g}{refined}"


def _parse(kind: type, row: dict[str, str]):
    return kind(**{field.name: field.type(row[field.name]) for field in fields(kind)})
