"""`coarsefine plan`."""

from dataclasses import replace
from pathlib import Path

from coarsefine import methods
from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.options import JsonOptions, ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import PlanOptions, Recipe, TrainConfig
from coarsefine.config.tuning import Tuning
from coarsefine.data.store import one_store
from coarsefine.report.forecast import forecast_text
from coarsefine.runs.run import forecast_run
from coarsefine.runtime.files import to_json


@one_store()
def run(
    path: Path,
    plan: PlanOptions,
    model: ModelOptions,
    recipe: Recipe,
    output: JsonOptions,
    reading: ReadOptions,
    tuning: Tuning,
) -> None:
    plan.check_budget()
    method = methods.resolve(plan.method)
    print_status(f"Reading {path}")
    assembled = assemble(path, model, replace(recipe, tuning=tuning), reading, method=method)
    workload = assembled.workload
    for note in assembled.notes:
        print_status(note)
    config = TrainConfig.of(plan, workload.recipe, method=method)
    if (found := forecast_run(workload.model(plan.seed), workload.data, config)) is None:
        return
    print_result(to_json(found, indent=2) if output.json else forecast_text(found))
