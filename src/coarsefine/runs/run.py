"""One run, for `fit`, `compare` and the command: read, plan, train, write."""

import copy
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from coarsefine import methods, models
from coarsefine.config.training import TrainConfig
from coarsefine.data.fingerprints import SplitRecord
from coarsefine.errors import CoarsefineError, DamagedSampleError, DivergedError, describe
from coarsefine.executors.pipeline.executor import can_wind_down
from coarsefine.executors.pipeline.follower import follow
from coarsefine.planning.forecast import forecast
from coarsefine.report.history import history_of
from coarsefine.runs.checkpoints import CheckpointWriter, check_storable
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.init_from import EarlierRun
from coarsefine.runs.output import RunOutput
from coarsefine.runs.record import CommandRecord, describe_run
from coarsefine.runs.resuming import apply_changes, resumed_description
from coarsefine.runs.setup import Setup
from coarsefine.runs.split import record_of
from coarsefine.runtime.clock import Clock, Stopwatch
from coarsefine.runtime.devices import device_and_dtype, forget_peak_memory
from coarsefine.runtime.distributed import (
    Mesh,
    ProcessGroup,
    failing_together,
    pipeline_mesh,
    process_group,
)
from coarsefine.runtime.interrupts import Interrupted, deferred
from coarsefine.runtime.torch_compat import import_optimizer_dependencies
from coarsefine.surgery.extra_state import extra_state_preserved
from coarsefine.surgery.state import model_identity, state_preserved, values_preserved
from coarsefine.surgery.state_dicts import copy_of_state, load_state, state_of
from coarsefine.tasks.problem import Problem
from coarsefine.training.events import Log
from coarsefine.training.preparation import TrainingData, placed, prepared
from coarsefine.training.recovery import train_with_recovery
from coarsefine.training.state import TrainingState


@dataclass(frozen=True)
class Run:
    """What `fit` returns. The trained weights are in the model that it was given."""

    metrics: dict[str, float]
    """At full resolution, on `val`, or on training samples if there was none."""
    seconds: float
    """Training time: everything but the first reading of the data, and evaluating."""
    steps: int
    out: Path | None
    summary: dict[str, Any] = field(repr=False)
    """The contents of summary.json."""
    model: nn.Module = field(repr=False, compare=False)
    """Takes and returns full-size samples. It is the model that `fit` was given if the run ended on
    the full grid, and otherwise a module around that: restrict, model, interpolate, refine."""
    history: list[dict[str, Any]] = field(repr=False, default_factory=list)
    """A row for each evaluation: its `step`, `seconds`, `stage` and `lr`, the mean `train_loss`
    since the row before, likewise what a step has logged, and then the metrics."""


def train_model(
    model: nn.Module,
    data: TrainingData,
    config: TrainConfig,
    output: RunOutput,
    command: CommandRecord | None = None,
) -> Run:
    """Train `model` in place, on every rank. `config` comes from `output.resolved_config`."""
    if output.folder is not None and output.has_only_results:
        return _finished_run(model, output.folder, process_group(config.tuning_or_default))
    tuning, (config, mesh) = config.tuning, divide_ranks(config)
    if (pipeline_group := mesh.stages).size == 1:
        return _run(model, data, config, output, command, mesh)
    device_and_dtype(model)  # It refuses what is no model.
    # The other ranks make their optimizers only once the first is waiting for them to train.
    import_optimizer_dependencies()
    pipeline_group.check_same({"model": model_identity(model)})
    with deferred() if output.folder else nullcontext(), failing_together(tuning):
        if not pipeline_group.is_leader:
            return _follow(model, config, mesh)
        try:
            run = _run(model, data, config, output, command, mesh)
        except (Exception, Interrupted) as error:
            if can_wind_down(error, mesh.copies):
                _tell_followers(error, pipeline_group)
            raise
        result = run.summary, run.history, run.out, copy_of_state(model)
        pipeline_group.scatter([result] * pipeline_group.size)
        return run


def divide_ranks(config: TrainConfig) -> tuple[TrainConfig, Mesh]:
    """Return the config for the ranks that have data, and how the ranks form pipelines.

    In layer-parallel training only the first rank of each pipeline has data.
    """
    tuning = config.tuning_or_default
    group = process_group(tuning)
    if group.size == 1 or not isinstance(config.method, methods.LayerParallel):
        return config, Mesh()
    if group.size % (stages := config.method.stages or group.size):
        raise CoarsefineError(
            f"Each of the {stages} stages needs one rank, and there are {group.size}. Start "
            f"{stages} or a multiple of that, or leave out stages and cuts."
        )
    return replace(config, tuning=replace(tuning, data_parallel=False)), pipeline_mesh(
        group, stages
    )


def _run(
    model: nn.Module,
    data: TrainingData,
    config: TrainConfig,
    output: RunOutput,
    command: CommandRecord | None,
    mesh: Mesh,
) -> Run:
    folder = output.folder
    with ExitStack() as stack:
        # Read.
        with Stopwatch() as reading:
            problem = stack.enter_context(prepared(model, data, config))
            split = _split(problem, data, output, command) if problem.group.is_leader else None
        if config.init_from is not None and output.stored is None:
            earlier = EarlierRun.open(config.init_from)
            if earlier.load_into(model):
                problem = earlier.continued(problem)
            problem = earlier.on_its_grid(problem, methods.resolve(config.method))
        problem = problem.on_mesh(mesh)
        method, group = methods.resolve(config.method), problem.group
        output.match_names(model, group)
        stored = output.stored
        if stored is not None and not stored.setup["outside_parameters"]:
            problem.objective.parameters = []  # The stored optimizer has no place for them.
        if not output.recovers:  # It is a trial, and the next one shares its loss.
            stack.enter_context(values_preserved(problem.objective.stored_tensors))
        setup = Setup(model, problem, method, None if stored is None else stored.batch_sizes)
        stack.callback(setup.replica.release)
        run = describe_run(setup, command, thorough=folder is not None)
        group.check_same(run.identity() | {"evaluations": config.evaluations})
        if folder and stored:
            failures = group.run_on_leader(folder.failures)
            run = resumed_description(stored, run, failures, folder.path)
            if group.run_on_leader(folder.summary.exists):
                finished = _finished_run(model, folder, group)
                setup.replica.load_outside(
                    group.run_on_leader(lambda: _outside_of(finished, output))
                )
                return finished

        # Plan, or take up the stored plan.
        log = Log(output.listeners(stack) if group.is_leader else [])
        with extra_state_preserved(model) if stored is None else nullcontext():
            state = _first_state(setup, output, log, run.facts())
        if stored is not None:
            apply_changes(state, stored, run)
        state.clock.phases["reading"] += reading.seconds + (
            command.reading_seconds if command else 0
        )

        # Train.
        if folder is not None:
            group.run_on_leader(lambda: output.begin(run, split, log))
            output.enter_context(deferred())
        writer = None if folder is None else CheckpointWriter(folder.checkpoint, run)
        try:
            summary = train_with_recovery(state, writer, output.recovers)
        except DivergedError:
            if group.is_leader:
                output.write_report(log)
            raise
        except DamagedSampleError as error:
            log.emit("damaged", message=str(error))
            if folder is None:
                raise
            raise DamagedSampleError(f"{error} Then resume the run.") from error
        log.emit("end", **summary)

    # Write, now that the model has its own shapes and device again.
    trained = model
    if (coarse_model := state.evaluator.coarse_model) is not None:
        trained = coarse_model.settled()

    def write() -> dict[str, Any]:
        warnings = [*(command.reading_warnings if command else ()), *log.events[0]["warnings"]]
        return output.finish(trained, summary | run.facts() | {"warnings": warnings}, log)

    history = group.run_on_leader(lambda: history_of(log.events))
    return _as_run(group.run_on_leader(write), history, folder.path if folder else None, trained)


def forecast_run(
    model: nn.Module, data: TrainingData, config: TrainConfig
) -> dict[str, Any] | None:
    """Plan a run and forecast its stages. A rank that would only follow a pipeline gets None."""
    config, mesh = divide_ranks(config)
    if not mesh.stages.is_leader:
        return None
    method = methods.resolve(config.method)
    with (
        prepared(model, data, config) as problem,
        extra_state_preserved(model),
        ExitStack() as undo,
    ):
        setup = Setup(model, problem.on_mesh(mesh), method)
        undo.callback(setup.replica.release)

        def make_forecast() -> dict[str, Any]:
            planner = setup.planner()
            schedule = planner.schedule(method, Clock(problem.device))
            return forecast(schedule, planner.probe, setup.replica, setup.problem)

        return setup.problem.group.run_on_leader(make_forecast)


def _split(
    problem: Problem, data: TrainingData, output: RunOutput, command: CommandRecord | None
) -> SplitRecord | None:
    """Return the record of the run's samples, and warn of any that are on both sides."""
    if command is not None:
        return command.split
    if output.folder is None and (data.val is None or data.val is data.train):
        return None
    earlier = problem.config.init_from and RunFolder(problem.config.init_from)
    problem = replace(problem, val=None) if data.val is data.train else problem
    return record_of(problem, output.folder if output.stored else earlier or None)


def _first_state(setup: Setup, output: RunOutput, log: Log, facts: dict[str, Any]) -> TrainingState:
    problem = setup.problem
    forget_peak_memory(problem.device)
    if output.stored is not None:
        checkpoint = problem.group.broadcast(output.checkpoint)
        assert checkpoint is not None
        state = setup.resume(log, checkpoint)
    else:
        if output.folder is not None:
            _check_states(setup)
        state = setup.start(log, facts)
    if problem.device.type != "cpu":
        with state.clock.phase("data"):
            problem.move_data(problem.train)
    return state


def _check_states(setup: Setup) -> None:
    """Refuse what a checkpoint could not hold. Some state appears only with a pass or a step."""
    replica, model = setup.replica, setup.replica.model
    check_storable(setup.lr_schedule.state_dict(), "The state of the scheduler")
    if setup.problem.config.optimizer_name is None:
        twin = replica.optimizer
        with suppress(Exception):  # Not every optimizer can be copied, or step without a closure.
            twin = copy.deepcopy(twin)
            for parameter in (p for group in twin.param_groups for p in group["params"]):
                parameter.grad = torch.ones_like(parameter)
            twin.step()
        initial = replica.optimizer.state_dict()
        check_storable(twin.state_dict(), "The state of the optimizer", initial)

    def unusual_entries() -> dict[str, Any]:
        return {name: x for name, x in state_of(model).items() if type(x) is not torch.Tensor}

    if initial := unusual_entries():
        with state_preserved(model), torch.no_grad():
            with suppress(Exception):  # The probe reports errors.
                replica.forward(setup.problem.example(), training=True)
            for name, value in unusual_entries().items():
                check_storable({name: value}, f"The entry {name} of the model's state", initial)


def _finished_run(model: nn.Module, folder: RunFolder, group: ProcessGroup) -> Run:
    """Load the weights of a run that has already finished, and return its result."""
    summary = group.run_on_leader(folder.read_summary)
    trained = models.at_resolution(model, summary["resolution"])
    group.run_on_leader(lambda: folder.load_weights(trained))
    load_state(trained, group.run_on_leader(lambda: copy_of_state(trained)))
    history = group.run_on_leader(lambda: history_of(folder.read_events()))
    return _as_run(summary, history, folder.path, trained)


def _outside_of(run: Run, output: RunOutput) -> list[torch.Tensor]:
    """Return the loss's or the step's tensors that belong to a finished run's model."""
    checkpoint = output.checkpoint or {}
    if run.summary.get("kept_step", run.steps) != run.steps:
        return checkpoint["selection"].get("best_outside", [])
    return checkpoint["executor"]["outside"]


def _as_run(
    summary: dict[str, Any], history: list[dict[str, Any]], out: Path | None, model: nn.Module
) -> Run:
    figures = summary["metrics"], summary["seconds"], summary["steps"]
    return Run(*figures, out, summary, model, history)


def _follow(model: nn.Module, config: TrainConfig, mesh: Mesh) -> Run:
    """Run a pipeline stage until the first rank sends its result or its error."""
    with placed(model, config) as device:
        outcome = follow(model, config, device, mesh)
    if isinstance(outcome, BaseException):
        raise outcome
    summary, history, out, weights = outcome
    load_state(model, weights)
    return _as_run(summary, history, out, model)


def _tell_followers(error: BaseException, group: ProcessGroup) -> None:
    if not isinstance(error, CoarsefineError | Interrupted):
        error = CoarsefineError(f"Rank 0 failed with {describe(error)}.")
    group.scatter([error] * group.size)
