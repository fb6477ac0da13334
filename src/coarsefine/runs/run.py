"""One run, for `fit`, `compare` and the command: joins data, method, engine and run folder."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from coarsefine import __version__, methods
from coarsefine.config.budget import Budget
from coarsefine.config.restoration import Restoration, is_restoration
from coarsefine.config.training import Recipe, process_group
from coarsefine.data.sources import open_samples
from coarsefine.errors import CoarsefineError, DivergedError, describe
from coarsefine.executors.compiling import eager
from coarsefine.executors.pipeline.follower import follow
from coarsefine.io.description import Description
from coarsefine.methods import Method
from coarsefine.planning.planner import Training
from coarsefine.report.progress import display
from coarsefine.report.tensorboard import TensorBoardLogger
from coarsefine.runs.checkpoints import Checkpoints
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.identity import model_identity, run_identity
from coarsefine.runtime.devices import choose_device, device_and_dtype, training_on
from coarsefine.runtime.distributed import SINGLE_PROCESS, LostRankError, ProcessGroup
from coarsefine.runtime.files import Lock, write_text
from coarsefine.runtime.interrupts import Interrupted, deferred
from coarsefine.runtime.process import process_tuned
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.tasks.goal import as_floats
from coarsefine.tasks.preprocessing import Feed
from coarsefine.tasks.problem import Problem, take_in
from coarsefine.tasks.restoration.pairs import pose
from coarsefine.training.events import Event, Listener, Log, passing_on
from coarsefine.training.handover import copied


@dataclass(frozen=True)
class Run:
    """What `fit` returns. The trained weights are in the model that it was given."""

    metrics: dict[str, float]
    """At full resolution, on `val`, or on training samples if there was none."""
    seconds: float
    """Training time: everything but reading the data and evaluating."""
    steps: int
    out: Path | None
    summary: dict[str, Any] = field(repr=False)
    """The contents of summary.json."""


@dataclass(frozen=True)
class Output:
    """Where a run is written and shown, and what the command adds to its record."""

    folder: RunFolder | None = None
    resume: bool = False
    overwrite: bool = False
    progress: bool = True
    callbacks: Sequence[Callable[[Event], object]] = ()
    board: TensorBoardLogger | None = None
    config: dict[str, Any] | None = None
    description: Description | None = None
    model: dict[str, Any] | None = None
    reading_seconds: float = 0.0


def posed(task: Any, train: Any, val: Any, recipe: Recipe) -> tuple[Any, Any, Recipe]:
    """The data and the recipe for `task`. To the engine, a restoration is a field."""
    if not is_restoration(task):
        return train, val, replace(recipe, task=task)
    task = task if isinstance(task, Restoration) else Restoration(task)
    train, val, corruption = pose(task, train, val, recipe.store())
    return train, val, replace(recipe, task="field", corruption=corruption)


@contextmanager
def _placed(model: nn.Module, recipe: Recipe) -> Iterator[Feed]:
    """Puts the model on its device and tunes the process, and undoes both after."""
    home, dtype = device_and_dtype(model)
    device = choose_device(recipe.device, home)
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        generators_preserved(),
        eager(),
        process_tuned(recipe.tuning, cuda=device.type == "cuda"),
        training_on(model, device),
    ):
        yield Feed(recipe, device, dtype)


@contextmanager
def prepared(model: nn.Module, train: Any, val: Any, recipe: Recipe) -> Iterator[Problem]:
    """The checked data, with the model placed."""
    group = process_group(recipe.tuning)
    given = {"val": "absent" if val is None else "given", "setting cache": recipe.tuning.cache}
    group.check_same(given)
    with _placed(model, recipe) as feed:
        reseed(recipe.seed, "reading")
        store = recipe.store()
        train_samples = open_samples(train, "train", store)
        val_samples = None if val is None else open_samples(val, "val", store)
        problem = take_in(model, train_samples, val_samples, feed)
        found = {"task": problem.task, "metrics": list(problem.objective.metrics())}
        group.check_same({"model": model_identity(model), **found})
        yield replace(problem, group=group)


def training_of(
    model: nn.Module, problem: Problem, method: Method, budget: Budget, log: Log
) -> Training:
    windowed = problem.group.run_on_leader(lambda: methods.counts_windows(method, problem))
    layered = isinstance(method, methods.LayerParallel)
    return Training(model, problem, budget, log, windowed, layered)


def train_model(
    model: nn.Module,
    train: Any,
    val: Any,
    method: Method,
    budget: Budget,
    recipe: Recipe,
    output: Output,
) -> Run:
    """Under several ranks all call this, and only the first reads and writes the folder."""
    pipeline_group = process_group(recipe.tuning)
    if pipeline_group.size == 1 or not isinstance(method, methods.LayerParallel):
        return _train(model, train, val, method, budget, recipe, output)
    device_and_dtype(model)
    pipeline_group.check_same({"model": model_identity(model)})
    if not pipeline_group.is_leader:
        with _placed(model, recipe) as feed, deferred() if output.folder else nullcontext():
            if isinstance(
                outcome := follow(model, feed, pipeline_group), CoarsefineError | Interrupted
            ):
                raise outcome
        model.load_state_dict(outcome[1])
        return outcome[0]
    alone = replace(recipe, tuning=replace(recipe.tuning, data_parallel=False))
    with deferred() if output.folder else nullcontext():
        return _lead(
            partial(_train, model, train, val, method, budget, alone, output, pipeline_group),
            model,
            pipeline_group,
        )


def _lead(train: Callable[[], Run], model: nn.Module, pipeline_group: ProcessGroup) -> Run:
    """The other ranks of a layer-parallel run are told how it ended."""
    try:
        run = train()
    except (Exception, Interrupted) as error:
        if not isinstance(error, LostRankError):
            theirs = CoarsefineError(f"Rank 0 failed with {describe(error)}.")
            is_ours = isinstance(error, CoarsefineError | Interrupted)
            pipeline_group.scatter([error if is_ours else theirs] * pipeline_group.size)
        raise
    pipeline_group.scatter([(run, copied(model.state_dict()))] * pipeline_group.size)
    return run


def _train(
    model: nn.Module,
    train: Any,
    val: Any,
    method: Method,
    budget: Budget,
    recipe: Recipe,
    output: Output,
    pipeline_group: ProcessGroup = SINGLE_PROCESS,
) -> Run:
    start, group = time.perf_counter(), process_group(recipe.tuning)
    folder, resume = group.broadcast((output.folder, output.resume))
    if resume and folder is None:
        raise CoarsefineError("resume needs out, the folder of the run to continue.")
    with ExitStack() as lasting:
        lock = lasting.enter_context(Lock())
        if folder is not None:
            group.run_on_leader(lambda: folder.claim(lock, resume, output.overwrite))
        with ExitStack() as stack:
            problem = replace(
                stack.enter_context(prepared(model, train, val, recipe)),
                pipeline_group=pipeline_group,
            )
            reading = output.reading_seconds + time.perf_counter() - start
            log = Log(_listeners(output, stack) if group.is_leader else [])
            training = training_of(model, problem, method, budget, log)
            stack.callback(training.executor.release)
            facts = _facts(model, problem, method, training, output)
            identity = run_identity(training, facts["method"], thorough=folder is not None)
            group.check_same(identity | {"evaluations": recipe.evaluations})

            checkpoints, state = Checkpoints(folder.checkpoint, identity) if folder else None, None
            if folder is not None and checkpoints is not None and resume:
                state, finished = group.run_on_leader(lambda: _stored(folder, checkpoints, model))
                if finished is not None:
                    model.load_state_dict(group.run_on_leader(lambda: copied(model.state_dict())))
                    return _as_run(finished, folder)
            if checkpoints is not None and state is not None:
                loop = training.resume(state, checkpoints)
            else:
                loop = training.begin(method.plan, checkpoints, **facts)
            if folder is not None:
                config = (
                    None if state else output.config or _config(facts, budget, recipe, training)
                )
                group.run_on_leader(lambda: _open(folder, lock, output, config, log))
                lasting.enter_context(deferred())

            training.clock.phases["reading"] += reading
            try:
                summary = training.finish(loop)
            except DivergedError:
                if folder is not None and group.is_leader:
                    _write_report(folder, log.events)
                raise
            log.emit("end", **summary)
        summary |= facts | {"budget": asdict(budget)}
        return _as_run(group.run_on_leader(lambda: _concluded(folder, model, summary, log)), folder)


def _listeners(output: Output, stack: ExitStack) -> list[Listener]:
    listeners = [passing_on(callback) for callback in output.callbacks]
    listeners += [stack.enter_context(display())] if output.progress else []
    return listeners + ([stack.enter_context(output.board)] if output.board else [])


def _concluded(
    folder: RunFolder | None, model: nn.Module, summary: dict[str, Any], log: Log
) -> dict[str, Any]:
    summary = summary | {"warnings": log.events[0]["warnings"]}
    if folder is None:
        return summary
    folder.write_weights(model)
    _write_report(folder, log.events)
    folder.write_summary(summary)
    return folder.read_summary() | {"metrics": summary["metrics"]}


def _stored(folder: RunFolder, checkpoints: Checkpoints, model: nn.Module) -> tuple[Any, Any]:
    """The state to resume from, or else the summary of a finished run, whose weights it loads."""
    state = checkpoints.load() if folder.checkpoint.exists() else None
    if state is None or not folder.summary.exists():
        return state, None
    folder.load_weights(model)
    return None, folder.read_summary()


def _open(
    folder: RunFolder, lock: Lock, output: Output, config: dict[str, Any] | None, log: Log
) -> None:
    if not lock.is_held:  # The folder is new, and another run may have had the same idea.
        folder.claim(lock, output.resume and not folder.checkpoint.exists(), output.overwrite, True)
    if config is not None:
        folder.start(config)
    folder.write_events(log.events)
    log.record_with(folder.append)


def _as_run(summary: dict[str, Any], folder: RunFolder | None) -> Run:
    out = None if folder is None else folder.path
    return Run(summary["metrics"], summary["seconds"], summary["steps"], out, summary)


def _write_report(folder: RunFolder, events: list[Event]) -> None:
    from coarsefine.report.page import render  # matplotlib is slow to import

    write_text(folder.report, render(events, folder.path.resolve().name))


def _facts(
    model: nn.Module, problem: Problem, method: Method, training: Training, output: Output
) -> dict[str, Any]:
    inputs, targets = problem.train.peek(1)
    data = output.description or Description(
        problem.task,
        list(inputs.shape[1:]),
        list(targets.shape[1:]),
        corruption=problem.feed.recipe.corruption,
    )
    device = problem.feed.device
    return {
        "method": methods.settings(method),
        "model": output.model or {"name": type(model).__name__},
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "data": asdict(data),
        "samples": {"train": problem.train.count, "val": problem.val.count if problem.val else 0},
        "batch_size": training.batch_size,
        "evaluation_batch_size": training.evaluator.batch_size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "ranks": problem.ranks,
        "threads": torch.get_num_threads(),
        "versions": {"coarsefine": __version__, "torch": str(torch.__version__)},
    }


def _config(
    facts: dict[str, Any], budget: Budget, recipe: Recipe, training: Training
) -> dict[str, Any]:
    """The settings of a run started from Python. Callables cannot be written down."""
    return {
        "method": facts["method"],
        budget.unit: budget.amount,
        "batch_size": recipe.batch_size or training.problem.train.loader_batch_size,
        "accumulate": recipe.accumulate,
        "lr": training.peak_lr if recipe.optimizer else recipe.lr,
        "task": (facts["data"]["corruption"] or facts["data"]["task"])["kind"],
        **{name: getattr(recipe, name) for name in ("seed", "ignore_index")},
        "stop_at": as_floats(recipe.stop_at),
        **asdict(recipe.tuning),
        "data_parallel": recipe.tuning.data_parallel or training.problem.ranks > 1,
    }
