"""`coarsefine plan`."""

from dataclasses import replace
from pathlib import Path

from coarsefine import methods
from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.options import JsonOptions, PlanOptions, RecipeOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.budget import Budget
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import process_group
from coarsefine.config.tuning import Tuning
from coarsefine.report.forecast import forecast_text
from coarsefine.runs.run import prepared, training_of
from coarsefine.runtime.distributed import SINGLE_PROCESS
from coarsefine.runtime.files import to_json
from coarsefine.training.events import Log


def run(
    path: Path,
    plan: PlanOptions,
    how: RecipeOptions,
    output: JsonOptions,
    reading: ReadOptions,
    tuning: Tuning,
) -> None:
    budget, method = Budget.of(plan.epochs, plan.steps, plan.seconds), methods.resolve(plan.method)
    print_status(f"Reading {path}")
    workload, pipeline_group = assemble(path, how, reading, tuning)[0], SINGLE_PROCESS
    if isinstance(method, methods.LayerParallel):  # Its first rank has the data to itself.
        pipeline_group, tuning = process_group(tuning), replace(tuning, data_parallel=False)
    if not pipeline_group.is_leader:
        return
    model, recipe = (
        workload.model(plan.seed),
        replace(workload.recipe, seed=plan.seed, tuning=tuning),
    )
    with prepared(model, workload.train, workload.val, recipe) as problem:
        training = training_of(
            model, replace(problem, pipeline_group=pipeline_group), method, budget, Log([])
        )
        found = problem.group.run_on_leader(lambda: training.forecast(method.plan))
    print_result(to_json(found, indent=2) if output.json else forecast_text(found))
