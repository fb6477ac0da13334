"""`coarsefine compare`."""

from dataclasses import asdict
from pathlib import Path

from coarsefine.cli.console import print_result
from coarsefine.cli.options import CompareOptions, RecipeOptions
from coarsefine.cli.workload import assemble
from coarsefine.comparison.compare import Rules, race
from coarsefine.config.reading import ReadOptions
from coarsefine.config.tuning import Tuning


def run(
    path: Path, options: CompareOptions, how: RecipeOptions, reading: ReadOptions, tuning: Tuning
) -> None:
    rules = asdict(options)
    rules["methods"] = {name: name for name in options.methods} | rules.pop("define")
    workload, _, _ = assemble(path, how, reading, tuning)
    print_result(str(race(workload, Rules(**rules))))
    print_result(f"Table, plot and JSON: {options.out}")
