"""Running a study's trials, in this process or side by side in several."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

import loky
from torch import nn

from coarsefine.comparison.study import ADAMW_ARM, TUNING_SEED, Study, Trial
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.errors import CoarsefineError, CoarsefineWarning, DivergedError
from coarsefine.plans import Method
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.training.preparation import TrainingData

Result = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """What the arms of a comparison share, and each arm's method by its label."""

    make_model: Callable[[], nn.Module]
    data: TrainingData
    recipe: Recipe
    methods: dict[str, Method] = field(default_factory=dict)
    metric: str | None = None
    resolutions: dict[str, str | float] = field(default_factory=dict)
    """The option `resolution` of each arm that may stay on a coarse grid."""
    make_deeper_model: Callable[[], nn.Module] | None = None
    """The built-in network for full resolution, if it differs from that for a coarse grid."""

    def model(self, seed: int, is_deeper: bool = False) -> nn.Module:
        with generators_preserved():
            reseed(seed, "model")
            return ((is_deeper and self.make_deeper_model) or self.make_model)()

    def run(self, trial: Trial) -> Result:
        # A process keeps what cuDNN has found, so only the first trial on a shape would pay for it.
        tuning = replace(self.recipe.tuning_or_default, cudnn_benchmark=False)
        recipe = replace(self.recipe, tuning=tuning)
        if trial.arm == ADAMW_ARM:
            recipe = replace(recipe, optimizer="adamw", average=False)
        is_selective = recipe.keep == "best" or recipe.patience is not None
        config = TrainConfig.of(
            recipe,
            method=self.methods[trial.arm],
            resolution=self.resolutions.get(trial.arm, "full"),
            seconds=trial.budget,
            lr=trial.lr,
            batch_size=trial.batch_size,
            seed=trial.seed,
            evaluations=None if is_selective else 1,
            metric=self.metric if is_selective else None,
            progress=False,
        )
        with warnings.catch_warnings(), RunOutput(config, recovers=False) as output:
            warnings.simplefilter("ignore", CoarsefineWarning)  # The comparison's notes have them.
            try:
                is_deeper = bool(self.resolutions) and trial.arm not in self.resolutions
                model = self.model(trial.seed, is_deeper)
                summary = train_model(model, self.data, config, output).summary
            except DivergedError:
                return {"metrics": None, "seconds": trial.budget, "warnings": []}
            except CoarsefineError as error:  # A wider search may reach a batch that is too large.
                if trial.seed != TUNING_SEED:
                    raise
                failed = f"The try with a batch of {trial.batch_size} failed. {error}"
                return {"metrics": None, "seconds": trial.budget, "warnings": [failed]}
        keys = ("metrics", "seconds", "steps", "work_units", "stages", "phases", "half", "warnings")
        return {key: summary[key] for key in (*keys, "resolution")}


def run_trials(study: Study, workload: Workload, jobs: int) -> Iterator[Trial]:
    """Fill in `study.results`, and yield each trial as it ends."""
    if jobs == 1:
        while wanted := study.ready_trials():
            study.results[wanted[0]] = workload.run(wanted[0])
            yield wanted[0]
        return
    pool = loky.ProcessPoolExecutor(jobs, initializer=_adopt, initargs=(workload,))
    running: dict[Future[Result], Trial] = {}
    try:
        while wanted := study.ready_trials():
            waiting = [
                t
                for t in dict.fromkeys(wanted + study.speculative_trials())
                if t not in running.values()
            ]
            for trial in waiting[: jobs - len(running)]:
                running[pool.submit(_run, trial)] = trial
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                trial = running.pop(future)
                study.results[trial] = future.result()
                yield trial
    finally:
        pool.shutdown(kill_workers=bool(running))


_adopted: list[Workload] = []
"""In a worker process, the workload, which is sent only once."""


def _adopt(workload: Workload) -> None:
    _adopted.append(workload)
    # loky would take the memory that the tuned path keeps for a leak, and restart the worker.
    loky.process_executor._USE_PSUTIL = False  # noqa: SLF001


def _run(trial: Trial) -> Result:
    return _adopted[0].run(trial)
