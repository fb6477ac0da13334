"""`coarsefine train`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from coarsefine import methods
from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.inheriting import inherited_reading
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.parsing import refuse_code
from coarsefine.cli.workload import assemble
from coarsefine.config.options import from_values
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import TrainConfig
from coarsefine.config.tuning import Tuning
from coarsefine.errors import format_shape, noted_warnings
from coarsefine.io.description import Description
from coarsefine.report.formatting import metrics_line
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.init_from import EarlierRun
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.runs.split import StoredSplit
from coarsefine.runtime.clock import Stopwatch
from coarsefine.training.preparation import TrainingData


def run(path: Path, given: dict[str, Any]) -> None:
    # What needs no data is checked before the data is read.
    config = from_values(TrainConfig, given | {"tuning": from_values(Tuning, given)})
    with RunOutput(config, given=given) as output:
        stored, folder = output.stored, output.folder
        assert folder is not None
        if stored is not None:
            refuse_code(stored.options, given)
        config = output.resolved_config()
        model = from_values(ModelOptions, output.options)
        reading = from_values(ReadOptions, output.options)
        if output.has_only_results:
            return _print_outcome(folder, had_finished=True)
        had_finished = config.resume and folder.summary.exists()
        earlier, split, tuning = None, None, config.tuning_or_default
        print_status(f"Reading {path}")
        with Stopwatch() as loading, noted_warnings() as warnings:
            if stored is not None:
                split = StoredSplit(folder, is_resumed=True)
            elif config.init_from:
                earlier = EarlierRun.open(config.init_from)
                split, reading = earlier.split, inherited_reading(earlier, path, reading, tuning)
            workload, record, key, notes = assemble(
                path, model, config, reading, stored, earlier, split, methods.resolve(config.method)
            )
        _describe(workload.data, record.description, record.model["name"])
        for note in notes:
            print_status(note)
        record = replace(record, reading_seconds=loading.seconds, reading_warnings=warnings)
        data = replace(workload.data, key=key)
        config = TrainConfig.of(workload.recipe)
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
        print_status(f"{task.classes - description.first_label} classes{ignored}")
