"""`coarsefine train`."""

import time
from dataclasses import asdict, replace
from pathlib import Path

from coarsefine import methods
from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.options import PlanOptions, RecipeOptions, TrainOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.budget import Budget
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import process_group
from coarsefine.config.tuning import Tuning
from coarsefine.errors import format_shape
from coarsefine.report.formatting import metrics_line
from coarsefine.report.tensorboard import TensorBoardLogger
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.run import Output, train_model


def run(
    path: Path,
    plan: PlanOptions,
    how: RecipeOptions,
    options: TrainOptions,
    reading: ReadOptions,
    tuning: Tuning,
) -> None:
    # What needs no data is checked before the data is read.
    budget = Budget.of(plan.epochs, plan.steps, plan.seconds)
    method, folder = methods.resolve(plan.method), RunFolder(options.out)
    board = TensorBoardLogger(folder.path / "tensorboard") if options.tensorboard else None
    process_group(tuning).run_on_leader(
        lambda: folder.check_free(options.resume, options.overwrite)
    )

    start = time.perf_counter()
    print_status(f"Reading {path}")
    workload, data, design = assemble(path, how, reading, tuning)
    held_out = len(workload.val[0]) if workload.val else 0
    print_status(
        f"{len(workload.train[0]):,} training and {held_out:,} validation samples of "
        f"{format_shape(data.input_shape)}; task {data.task_name}; model {design['name']}"
    )
    if names := data.class_names:
        print_status(f"{len(names)} classes: {', '.join(names[:10])}{', ...' * (len(names) > 10)}")
    elif data.task.classes:
        ignored = "" if data.task.ignored is None else f"; the label {data.task.ignored} is ignored"
        print_status(f"{data.task.classes} classes{ignored}")
    recipe = replace(
        workload.recipe,
        seed=plan.seed,
        evaluations=options.evaluations,
        stop_at=options.stop_at,
        checkpoint_seconds=options.checkpoint_seconds,
    )
    config = asdict(plan) | asdict(options) | asdict(how) | asdict(reading) | asdict(tuning)
    config = {k: v for k, v in config.items() if k not in ("out", "resume", "overwrite")}
    output = Output(
        folder,
        options.resume,
        options.overwrite,
        config=config | {"method": methods.settings(method)},
        description=data,
        board=board,
        model=design,
        reading_seconds=time.perf_counter() - start,
    )
    model = workload.model(plan.seed)
    finished = options.resume and folder.summary.exists()
    result = train_model(model, workload.train, workload.val, method, budget, recipe, output)
    if finished:
        print_result(f"This run had already finished: {metrics_line(result.metrics)}")
    print_result(f"Weights: {folder.weights}\nReport:  {folder.report}")
