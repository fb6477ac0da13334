"""`coarsefine compare`."""

from dataclasses import replace
from pathlib import Path

from coarsefine.cli.console import print_result
from coarsefine.cli.options import DefineOptions, ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.comparison.compare import choices_on_record, run_comparison, with_settled_choices
from coarsefine.config.comparison import CompareOptions
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe
from coarsefine.config.tuning import Tuning


def run(
    path: Path,
    options: CompareOptions,
    defined: DefineOptions,
    model: ModelOptions,
    recipe: Recipe,
    reading: ReadOptions,
    tuning: Tuning,
) -> None:
    methods = {name: name for name in options.methods} | defined.define
    recipe, options = with_settled_choices(replace(recipe, tuning=tuning), options)
    stored = choices_on_record(recipe, options)
    left_out = [name for name in ("flip", "shift") if getattr(model, name) is None]
    model = replace(model, **{name: stored[name] for name in left_out if stored})
    workload = assemble(path, model, recipe, reading).workload
    print_result(str(run_comparison(workload, replace(options, methods=methods))))
    print_result(f"Table, plot and JSON: {options.out}")
