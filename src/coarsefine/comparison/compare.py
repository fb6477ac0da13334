"""A comparison: time to the same quality, against a baseline that gets every other advantage."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from coarsefine.comparison.arms import adamw_arm, make_arms, methods_by_label, tries_set
from coarsefine.comparison.record import Record, check_folder, processor, stored_choices
from coarsefine.comparison.search import Setting, default_tries
from coarsefine.comparison.study import ADAMW_ARM, COARSE_ARM, TUNING_SEED, Arm, Study, Trial
from coarsefine.comparison.trials import Workload, run_trials
from coarsefine.config.comparison import DEFAULT_WIDENING, CompareOptions
from coarsefine.config.optimizers import OPTIMIZERS
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.samples import Samples
from coarsefine.errors import CoarsefineError, check_choice, check_integer
from coarsefine.methods.auto import Auto
from coarsefine.methods.plain import Plain
from coarsefine.optim.optimizers import make_optimizer
from coarsefine.optim.schedule import LRSchedule
from coarsefine.planning.batch_size import check_batch_size
from coarsefine.plans import Method
from coarsefine.report.comparison import comparison_table
from coarsefine.report.formatting import duration, number
from coarsefine.runs.record import describe_run
from coarsefine.runs.setup import Setup
from coarsefine.runtime.distributed import process_group
from coarsefine.runtime.files import locked
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.state import model_identity
from coarsefine.tasks.goal import direction
from coarsefine.tasks.problem import Problem
from coarsefine.training.preparation import prepared
from coarsefine.training.resolution import resolution_of

UNUSED = ("cache_dir", "cache_limit_gb", "cache_key", "cudnn_benchmark")
"""The settings on which no trial's time depends: the cache between runs, and cuDNN's search."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. Printing it gives the table."""

    speedups: dict[str, float]
    """Each method's median speed-up over the first baseline. `data` says if it is only a bound."""
    data: dict[str, Any] = field(repr=False)
    """The contents of compare.json."""

    @property
    def total_gain(self) -> dict[str, float]:
        """Each method's speed-up over `plain` with AdamW, or with your own optimizer."""
        return {name: entry["speedup"] for name, entry in self.data["total_gain"].items()}

    @property
    def method_gain(self) -> dict[str, float]:
        """Each method's speed-up over `plain` with the same optimizer: what its plan saves."""
        return {name: entry["speedup"] for name, entry in self.data["method_gain"].items()}

    @property
    def expert_gain(self) -> dict[str, float]:
        """Each method's speed-up over the best tuned `plain` on any one grid that was raced."""
        return {name: entry["speedup"] for name, entry in self.data["expert_gain"].items()}

    def __str__(self) -> str:
        return comparison_table(self.data)


def with_settled_choices(recipe: Recipe, options: CompareOptions) -> tuple[Recipe, CompareOptions]:
    """Return both with the choices that a stored comparison made, or that `tries` implies."""
    stored = choices_on_record(recipe, options)
    if tries_set(options.tries, "lr"):  # As with the option lr, such rates were chosen for AdamW.
        recipe = recipe.filled_in({"optimizer": "adamw"})
    chosen = "optimizer", "loss", "average", "resolution"
    recipe = recipe.filled_in({name: stored.get(name) for name in chosen})
    if recipe.optimizer == stored.get("optimizer"):
        recipe = recipe.filled_in({"lr": stored.get("lr")})
    return recipe, options.filled_in({"widening": stored.get("widening", DEFAULT_WIDENING)})


def choices_on_record(recipe: Recipe, options: CompareOptions) -> dict[str, Any]:
    """Return what the comparison that is being resumed chose for options that may be left out."""
    group = process_group(recipe.tuning_or_default)
    group.run_on_leader(lambda: check_folder(options.out))
    if options.overwrite:
        return {}
    sizes_given = tries_set(options.tries, "batch_size")
    return group.run_on_leader(lambda: stored_choices(options.out, sizes_given))


def run_comparison(workload: Workload, options: CompareOptions, resume: bool = True) -> Comparison:
    """Run the trials that `options.out` does not hold yet. Unless `resume`, it must hold none."""
    group = process_group(workload.recipe.tuning_or_default)
    recipe, options = with_settled_choices(workload.recipe, options)
    workload, study, setup = _prepare(replace(workload, recipe=recipe), options)

    def say(text: str) -> None:
        if options.progress and group.is_leader:
            print(text, file=sys.stderr, flush=True)

    with ExitStack() as stack:
        if (out := options.out) is not None:
            group.run_on_leader(lambda: stack.enter_context(locked(Path(out).expanduser())))
        record = Record(study, setup, out, group)
        if not options.overwrite:
            record.load_trials(resume)
        record.save()
        if study.ready_trials():
            least, most = (duration(seconds / options.jobs) for seconds in study.cost())
            done = f" {len(study.results)} finished trials are kept." if study.results else ""
            say(f"This will train for at least {least} and at most {most}, plus evaluation.{done}")
            for trial in run_trials(study, workload, options.jobs):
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


def _prepare(workload: Workload, options: CompareOptions) -> tuple[Workload, Study, dict[str, Any]]:
    """Check everything before any trial. Return the decoded workload, the study and its set-up."""
    if (seconds := options.seconds) is None:
        raise CoarsefineError("compare needs seconds, the time that each method gets.")
    _check_workload(workload, options.jobs)
    baselines = [options.baselines] if isinstance(options.baselines, str) else options.baselines
    methods, seeds = methods_by_label(options.methods, baselines), _seeds(options.seeds)
    tuning = workload.recipe.tuning_or_default
    tuning = replace(
        tuning, threads=tuning.threads or max(1, torch.get_num_threads() // options.jobs)
    )
    recipe, model = replace(workload.recipe, tuning=tuning), workload.model(0)

    config = TrainConfig.of(recipe, seconds=seconds, resolution="full")
    with prepared(model, workload.data, config) as problem:
        plain = Setup(model, problem, Plain())
        problem = plain.problem
        recipe = replace(recipe, optimizer=problem.config.optimizer, average=problem.config.average)
        if problem.train.patch is not None:
            recipe = replace(recipe, patch=problem.grid)
        metrics = list(plain.evaluator.check())
        setup = {
            **describe_run(plain).recipe_identity(),
            "resolution": recipe.resolution,
            "model": model_identity(model),
            "metrics": metrics,
            "first loss, from the model, loss and augment,": _first_loss(plain),
            "processor": processor(problem.device),
            "jobs": options.jobs,
            "ranks": problem.group.size,
            **{name: value for name, value in asdict(tuning).items() if name not in UNUSED},
        }
        usual, resolutions, factors = {}, {}, set()
        for name, method in methods.items():
            may_stay_coarse = name not in baselines and isinstance(method, Auto | Plain)
            asked = recipe.resolution if may_stay_coarse else "full"
            usual[name], factor = _usual_setting(plain, method, asked)
            if factor > 1:
                resolutions[name] = asked or "auto"
                factors.add(factor)
        for factor in sorted(factors) if options.expert and "plain" in baselines else ():
            baselines = [*baselines, name := f"{COARSE_ARM}{factor:.3g}"]
            methods[name], resolutions[name] = Plain(), factor
            usual[name] = next(usual[arm] for arm in resolutions)
    if recipe.batch_size is None:  # The default may rest on a timing.
        for name, size in choices_on_record(recipe, options).get("batch_sizes", {}).items():
            if name in usual:
                usual[name] = replace(usual[name], batch_size=size)
    metric = options.metric or metrics[0]
    check_choice("metric", metric, metrics)
    higher = direction(metric, problem.metrics.by_name)

    arms = _arms(methods, baselines, usual, problem, options)
    if ADAMW_ARM in arms:
        methods[ADAMW_ARM] = methods["plain"]
    settings = [setting for arm in arms.values() for setting in arm.tries]
    for setting in settings:
        check_batch_size(problem, setting.batch_size * recipe.accumulate)
    if len({setting.lr for setting in settings}) > 1:
        _check_lr_has_effect(model, recipe)
    data = workload.data
    train, val = _decoded(problem.train, data.train), _decoded(problem.val, data.val)
    # With no key every trial makes its own levels, and so pays for them.
    data = replace(data, train=train, val=val, key=None)
    study = Study(arms, seconds, seeds, metric, higher, usual)
    workload = replace(workload, data=data, recipe=recipe, methods=methods, metric=metric)
    return replace(workload, resolutions=resolutions), study, setup


def _arms(
    methods: dict[str, Method],
    baselines: Sequence[str],
    usual: dict[str, Setting],
    problem: Problem,
    options: CompareOptions,
) -> dict[str, Arm]:
    """Return an arm for each method and, unless they have AdamW or a factory, an AdamW baseline."""
    train, ranks, seconds = problem.train, problem.group.size, problem.config.budget.amount
    if (tries := options.tries) is None:
        least = min(setting.batch_size for setting in usual.values())
        may_halve = not train.makes_own_batches and least >= 4 * ranks
        tries = {name: default_tries(setting, may_halve) for name, setting in usual.items()}
    arms = make_arms(methods, baselines, tries, options.ladder, seconds, options.tune_at, usual)
    sizes = range(ranks, train.largest_batch + 1)
    for name in baselines:
        arms[name] = replace(arms[name], widening=options.widening or 0, batch_sizes=sizes)
    if problem.config.optimizer_name not in (None, "adamw") and "plain" in baselines:
        lr_factor = OPTIMIZERS["adamw"].lr / problem.config.optimizer_info.lr
        arms[ADAMW_ARM] = adamw_arm(arms["plain"], lr_factor)
    return arms


def _check_workload(workload: Workload, jobs: int) -> None:
    if jobs > 1 and process_group(workload.recipe.tuning_or_default).size > 1:
        raise CoarsefineError("With several ranks, all of them run each trial. Leave jobs at 1.")
    if workload.data.val is None:
        raise CoarsefineError("compare needs val: quality is measured on held-out data.")
    if isinstance(workload.make_model, nn.Module) or not callable(workload.make_model):
        raise CoarsefineError("make_model must be a function that returns a new model each time.")
    first, second = workload.model(0), workload.model(0)
    trained = {id(parameter) for parameter in first.parameters() if parameter.requires_grad}
    if any(id(parameter) in trained for parameter in second.parameters()):
        raise CoarsefineError(
            "make_model returns models that share weights, so one trial would train the next. "
            "Build every layer inside it, or return a copy.deepcopy."
        )


def _first_loss(setup: Setup) -> str:
    """Return the seeded model's loss on one seeded batch. It moves with model, loss and augment."""
    problem, replica = setup.problem, setup.replica
    reseed(0, "behaviour")
    batch = problem.prepare(problem.train.peek(4), level=None, training=True)
    with replica.trial_step(no_grad=True):
        return f"{problem.objective.loss(replica.forward(batch), batch).item():.5g}"


def _usual_setting(
    plain: Setup, method: Method, resolution: str | float | None
) -> tuple[Setting, float]:
    """Try a method's plan. Return the setting that its tries start from, and its grid's factor."""
    problem = plain.problem.with_config(replace(plain.problem.config, resolution=resolution))
    setup = Setup(plain.replica.model, problem, method)
    plan = setup.planner().plan(method)
    size = plan[0].batch_size if setup.batch_sizes.counts_windows else plain.batch_sizes.step
    factor = 1.0
    if plan.final.scored and isinstance(method, Auto | Plain):
        factor = max(resolution_of(problem, plan.final).factors)
    return Setting(plain.replica.updater.peak_lr, size // problem.config.accumulate), factor


def _check_lr_has_effect(model: nn.Module, recipe: Recipe) -> None:
    optimizers = [make_optimizer(model, replace(recipe, lr=lr)) for lr in (0.01, 0.02)]
    if len({LRSchedule(optimizer, recipe.scheduler, None).lr for optimizer in optimizers}) == 1:
        raise CoarsefineError(
            "The scheduler sets its own learning rate, so trying others would change nothing. "
            "Have it read optimizer.param_groups[0]['lr'], or pass tries with one lr."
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
    decoded = None if samples is None else samples.decoded()
    return given if decoded is None else decoded
