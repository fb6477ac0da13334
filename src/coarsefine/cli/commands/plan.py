"""`coarsefine plan`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from coarsefine import methods
from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.options import JsonOptions, ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import PlanOptions, Recipe, TrainConfig
from coarsefine.config.tuning import Tuning
from coarsefine.data.store import one_store
from coarsefine.planning.forecast import forecast
from coarsefine.report.forecast import forecast_text
from coarsefine.runs.run import divide_ranks
from coarsefine.runs.setup import Setup
from coarsefine.runtime.clock import Clock
from coarsefine.runtime.files import to_json
from coarsefine.training.preparation import prepared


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
    config, mesh = divide_ranks(TrainConfig.of(plan, workload.recipe, method=method))
    if not mesh.stages.is_leader:
        return
    network = workload.model(plan.seed)
    with prepared(network, workload.data, config) as problem:
        setup = Setup(network, problem.on_mesh(mesh), method)

        def make_forecast() -> dict[str, Any]:
            clock, planner = Clock(problem.device), setup.planner()
            schedule = planner.schedule(method, clock)
            return forecast(schedule, planner.probe, setup.replica, setup.problem)

        found = setup.problem.group.run_on_leader(make_forecast)
    print_result(to_json(found, indent=2) if output.json else forecast_text(found))
