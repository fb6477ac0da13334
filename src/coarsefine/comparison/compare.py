"""`compare`: time to the same quality, against a baseline that gets every other advantage."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from coarsefine.comparison.arms import LADDER, labelled, make_arms, usual_tries
from coarsefine.comparison.record import Record, processor
from coarsefine.comparison.study import TUNING_SEED, Setting, Study, Trial
from coarsefine.comparison.trials import Workload, run_trials
from coarsefine.config.budget import Budget
from coarsefine.config.training import Recipe, process_group
from coarsefine.data.samples import ArraySamples, Samples
from coarsefine.errors import CoarsefineError, check_choice, check_integer, check_positive
from coarsefine.methods import ARMS, resolve
from coarsefine.optim.schedule import Schedule, make_optimizer
from coarsefine.planning.batch_size import check_batch_size
from coarsefine.planning.planner import Training
from coarsefine.report.comparison import comparison_table
from coarsefine.report.formatting import duration, number
from coarsefine.runs.identity import behaviour, shared_identity
from coarsefine.runs.run import posed, prepared, training_of
from coarsefine.runtime.files import Lock
from coarsefine.tasks.goal import direction
from coarsefine.training.events import Log

SHARED_OPTIONS = (
    *("loss", "metrics", "batch_size", "accumulate", "lr", "optimizer", "scheduler", "augment"),
    *("task", "ignore_index", "device", "tuning"),
)


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. Printing it gives the table."""

    speedups: dict[str, float]
    """Each method's median speed-up over the first baseline. `data` says if it is only a bound."""
    data: dict[str, Any] = field(repr=False)
    """The contents of compare.json."""

    def __str__(self) -> str:
        return comparison_table(self.data)


@dataclass(frozen=True)
class Rules:
    """The options of `compare` that are its own. It documents them."""

    methods: Any
    seconds: float | None
    seeds: int | Sequence[int] = 3
    tries: Any = None
    baselines: Sequence[str] = ("plain",)
    ladder: Any = LADDER
    tune_at: float = 1.0
    metric: str | None = None
    jobs: int = 1
    out: str | Path | None = None
    resume: bool = True
    overwrite: bool = False
    progress: bool = True


def compare(
    make_model: Callable[[], nn.Module],
    train: Any,
    val: Any = None,
    *,
    methods: Sequence[Any] | Mapping[str, Any] = ("progressive",),
    seconds: float | None = None,
    seeds: int | Sequence[int] = Rules.seeds,
    tries: Sequence[Mapping[str, float]] | Mapping[str, Sequence[Any]] | None = None,
    baselines: Sequence[str] = Rules.baselines,
    ladder: Sequence[float] | Mapping[str, Sequence[float]] = LADDER,
    tune_at: float = Rules.tune_at,
    metric: str | None = None,
    jobs: int = Rules.jobs,
    out: str | Path | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Comparison:
    """Measure how much longer a tuned baseline takes to reach each method's quality.

    Every arm tries the same number of settings and keeps its best. Each then trains for `seconds`
    with every seed. The baseline also trains at other budgets, each with a complete schedule, until
    two of them enclose the method's quality.

    Args:
        make_model: Returns a new, untrained model. It is called under each trial's seed.
        train: As in `fit`.
        val: As in `fit`, but required.
        methods: Names or objects, or a dict of them by label.
        seconds: Each method's budget.
        seeds: How many seeds, or which.
        tries: Settings such as `{"lr": 3e-3, "batch_size": 32}`: one list for all arms, or a dict
            of equally long lists by label. By default three rates and a halved batch. With one
            setting or none, nothing is tuned.
        baselines: The labels of the arms to measure against. "plain" need not be in `methods`.
        ladder: The baseline's other budgets, as multiples of `seconds`, or a dict by baseline.
        tune_at: The budget at which baselines are tuned, as a multiple of `seconds`.
        metric: The name of the quality. By default the first metric.
        jobs: How many trials run at once, each in its own process with its share of the threads.
        out: The folder for compare.json, compare.txt and compare.png.
        overwrite: Discard the trials that `out` already holds. By default they are kept.
        progress: Report the cost and each trial on standard error.
        options: What all arms share, as in `fit`: loss, metrics, batch_size, accumulate, lr,
            optimizer, scheduler, augment, task, ignore_index, device and tuning.
    """
    given = locals()
    for option in options:
        check_choice("An option that compare shares with fit", option, SHARED_OPTIONS)
    task = options.pop("task", None)
    recipe = Recipe(**{name: value for name, value in options.items() if value is not None})
    rules = Rules(
        **{option.name: given[option.name] for option in fields(Rules) if option.name in given}
    )
    return race(Workload(make_model, *posed(task, train, val, recipe)), rules)


def race(workload: Workload, rules: Rules) -> Comparison:
    workload, study, setup = _prepare(workload, rules)
    group = process_group(workload.recipe.tuning)
    with Lock() as lock:
        if (out := rules.out) is not None:
            group.run_on_leader(lambda: lock.take(Path(out).expanduser()))
        return _race(workload, rules, study, setup)


def _race(workload: Workload, rules: Rules, study: Study, setup: dict[str, Any]) -> Comparison:
    group = process_group(workload.recipe.tuning)
    record = Record(study, setup, rules.out, group)
    if not rules.overwrite:
        record.take_up(rules.resume)
    record.save()

    def say(text: str) -> None:
        if rules.progress and group.is_leader:
            print(text, file=sys.stderr, flush=True)

    if study.wanted():
        least, most = (duration(seconds / rules.jobs) for seconds in study.cost())
        kept = f" {len(study.results)} finished trials are kept." if study.results else ""
        say(f"This will train for at least {least} and at most {most}, plus evaluation.{kept}")
        for trial in run_trials(study, workload, rules.jobs):
            record.save()
            say(_trial_line(study, trial))
    data = record.save(complete=True)
    first = [entry for entry in data["speedups"] if entry["over"] == data["speedups"][0]["over"]]
    say("")
    return Comparison({entry["method"]: entry["speedup"] for entry in first}, data)


def _trial_line(study: Study, trial: Trial) -> str:
    metrics = study.results[trial]["metrics"]
    role = "tuning" if trial.seed == TUNING_SEED else f"seed {trial.seed}"
    outcome = f"{study.metric} {number(metrics[study.metric])}" if metrics else "diverged"
    setting = f"lr {trial.lr:.3g}, batch {trial.batch_size}"
    return f"  {trial.arm}, {duration(trial.budget)}, {role}, {setting}: {outcome}"


def _prepare(workload: Workload, rules: Rules) -> tuple[Workload, Study, dict[str, Any]]:
    """Check everything before any trial, and decode the data once for all of them."""
    if rules.seconds is None:
        raise CoarsefineError("compare needs seconds, the time that each method gets.")
    check_positive("seconds", rules.seconds)
    check_integer("jobs", rules.jobs)
    if rules.jobs > 1 and process_group(workload.recipe.tuning).size > 1:
        raise CoarsefineError("With several ranks, all of them run each trial. Leave jobs at 1.")
    if workload.val is None:
        raise CoarsefineError("compare needs val: quality is measured on held-out data.")
    if isinstance(workload.make_model, nn.Module) or not callable(workload.make_model):
        raise CoarsefineError("make_model must be a function that returns a new model each time.")
    baselines = [rules.baselines] if isinstance(rules.baselines, str) else rules.baselines
    found, seeds, seconds = (
        labelled(rules.methods, baselines),
        _seeds(rules.seeds),
        float(rules.seconds),
    )
    tuning = workload.recipe.tuning
    threads = tuning.threads or max(1, torch.get_num_threads() // rules.jobs)
    recipe = replace(workload.recipe, tuning=replace(tuning, threads=threads))

    model = workload.model(0)
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if any(id(parameter) in trained for parameter in workload.model(0).parameters()):
        raise CoarsefineError(
            "make_model returns models that share weights, so one trial would train the next. "
            "Build every layer inside it, or return a copy.deepcopy."
        )
    with prepared(model, workload.train, workload.val, recipe) as problem:
        training = Training(model, problem, Budget("seconds", seconds), Log([]))
        metrics = training.evaluator.check()
        setup = {
            **shared_identity(training),
            "metrics": list(metrics),
            "first loss, from the model, loss and augment,": behaviour(training),
            "processor": processor(problem.feed.device),
            "jobs": rules.jobs,
            "ranks": problem.group.size,
            **{k: v for k, v in asdict(recipe.tuning).items() if k != "cache_dir"},
        }
        usual = {}
        for name, method in found.items():
            arm = resolve(method, ARMS)
            own = training_of(model, problem, arm, training.budget, Log([]))
            plan, _ = own.try_plan(arm.plan)
            size = (own if any(stage.level.window for stage in plan) else training).batch_size
            usual[name] = Setting(training.peak_lr, size // recipe.accumulate)
    metric = rules.metric or next(iter(metrics))
    check_choice("metric", metric, metrics)
    higher = direction(metric, problem.objective.metrics())

    if (tries := rules.tries) is None:
        least = min(setting.batch_size for setting in usual.values())
        may_rebatch = not problem.train.makes_own_batches and least >= 4 * problem.group.size
        tries = {name: usual_tries(setting, may_rebatch) for name, setting in usual.items()}
    arms = make_arms(found, baselines, tries, rules.ladder, seconds, rules.tune_at, usual)
    for setting in (setting for arm in arms.values() for setting in arm.tries):
        check_batch_size(problem, setting.batch_size * recipe.accumulate)
    if len({setting.lr for arm in arms.values() for setting in arm.tries}) > 1:
        _check_rate_is_heeded(model, recipe)
    train, val = _decoded(problem.train, workload.train), _decoded(problem.val, workload.val)
    workload = replace(workload, train=train, val=val, recipe=recipe)
    return workload, Study(arms, seconds, seeds, metric, higher), setup


def _check_rate_is_heeded(model: nn.Module, recipe: Recipe) -> None:
    recipes = [replace(recipe, lr=lr) for lr in (0.01, 0.02)]
    if len({Schedule(make_optimizer(model, r), r, None).lr for r in recipes}) == 1:
        raise CoarsefineError(
            "The scheduler sets its own learning rate, so trying other rates would change nothing. "
            "Have it read optimizer.param_groups[0]['lr'], or pass tries with one rate."
        )


def _seeds(given: int | Sequence[int]) -> list[int]:
    if not isinstance(given, Sequence):
        check_integer("seeds", given)
        given = range(given)
    for seed in given:
        check_integer("A seed", seed, 0)
    if not given or TUNING_SEED in given or len(set(given)) < len(given):
        raise CoarsefineError(f"seeds must be distinct, and not the tuning seed, {TUNING_SEED}.")
    return [int(seed) for seed in given]


def _decoded(samples: Samples | None, given: Any) -> Any:
    if isinstance(samples, ArraySamples):
        return samples.inputs.full, samples.targets.full
    return given
