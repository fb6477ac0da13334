"""`coarsefine train`."""

from dataclasses import replace
from pathlib import Path

from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.inheriting import inherited_reading
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.options import flags_of
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import PlanOptions, Recipe, RunOptions, TrainConfig
from coarsefine.config.tuning import Tuning
from coarsefine.errors import format_shape, noted_warnings
from coarsefine.io.description import Description
from coarsefine.report.formatting import metrics_line
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.init_from import EarlierRun
from coarsefine.runs.output import RunOutput
from coarsefine.runs.record import CommandRecord
from coarsefine.runs.run import train_model
from coarsefine.runs.split import StoredSplit
from coarsefine.runtime.clock import Stopwatch
from coarsefine.training.preparation import TrainingData

NOT_STORED = ("out", "resume", "overwrite")


def run(
    path: Path,
    plan: PlanOptions,
    model: ModelOptions,
    recipe: Recipe,
    options: RunOptions,
    reading: ReadOptions,
    tuning: Tuning,
) -> None:
    # What needs no data is checked before the data is read.
    with RunOutput(TrainConfig.of(plan, recipe, options, tuning=tuning)) as output:
        config, folder = output.resolved_config(), output.folder
        assert folder is not None
        if output.has_only_results:
            return _print_outcome(folder, had_finished=True)
        had_finished = options.resume and folder.summary.exists()
        earlier, split = None, None
        print_status(f"Reading {path}")
        with Stopwatch() as loading, noted_warnings() as warnings:
            if output.stored is not None:
                split = StoredSplit(folder, output.stored.start["data"], is_resumed=True)
            elif options.init_from:
                earlier = EarlierRun.open(options.init_from)
                split, reading = earlier.split, inherited_reading(earlier, path, reading, tuning)
            workload, description, design, patch, key, notes, samples = assemble(
                path, model, config, reading, output.stored, earlier, split
            )
        _describe(workload.data, description, design["name"])
        for note in notes:
            print_status(note)
        groups = plan, options, model, recipe, reading, tuning
        flags = {name: getattr(group, name) for group in groups for name in flags_of(group)}
        flags = {name: value for name, value in flags.items() if name not in NOT_STORED}
        record = CommandRecord(
            flags, description, design, patch, loading.seconds, warnings, samples
        )
        config = TrainConfig.of(config, workload.recipe)
        data = replace(workload.data, key=key)
        train_model(workload.model(config.seed), data, config, output, record)
    return _print_outcome(folder, had_finished)


def _print_outcome(folder: RunFolder, had_finished: bool) -> None:
    if had_finished:
        metrics = folder.read_summary()["metrics"]
        print_result(f"This run had already finished: {metrics_line(metrics)}")
    print_result(f"Weights: {folder.weights}\nReport:  {folder.report}")


def _describe(data: TrainingData, description: Description, model: str) -> None:
    held_out, task = len(data.val[0]) if data.val else 0, description.task
    cut = ", in patches" if description.patches else ""
    print_status(
        f"{len(data.train[0]):,} training and {held_out:,} validation samples{cut} of "
        f"{format_shape(description.input_shape)}; task {description.task_name}; model {model}"
    )
    if names := description.class_names:
        shown = names if len(names) <= 10 else [*names[:10], "..."]
        print_status(f"{len(names)} classes: {', '.join(shown)}")
    elif task.classes:
        ignored = "" if task.ignored is None else f"; the label {task.ignored} is ignored"
        print_status(f"{task.classes} classes{ignored}")
