"""What the layer-parallel benchmarks share. Each runs under torchrun, on two ranks."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import yaml

import coarsefine as cf
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.comparison.trials import Workload
from coarsefine.config.budget import Budget
from coarsefine.config.options import names_of
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.runtime import distributed

warnings.simplefilter("ignore", cf.CoarsefineWarning)
torch.set_num_threads(1)
WORLD = distributed.world()


def workload(data: str, options: str, mixed_precision: bool) -> Workload:
    """`options` are those of `coarsefine train`, as YAML. The optimizer is AdamW unless given.

    The layout and the precision are fixed, so that all arms compute alike.
    """
    given = yaml.safe_load(options)
    model = ModelOptions(
        **{name: given.pop(name) for name in names_of(ModelOptions) if name in given}
    )
    tuning = cf.Tuning(layout="channels-last", mixed_precision=mixed_precision)
    recipe = Recipe(**{"optimizer": "adamw"} | given, tuning=tuning)
    return assemble(Path(data), model, recipe, ReadOptions()).workload


def train(
    work: Workload,
    method: object,
    budget: Budget,
    seed: int,
    threads: int | None = None,
    model: torch.nn.Module | None = None,
    out: object = None,
) -> dict:
    """The run's summary. With `threads` it is on this rank alone, and otherwise on both."""
    tuning = replace(work.recipe.tuning, threads=threads, data_parallel=threads is None)
    config = TrainConfig.of(
        work.recipe,
        method=method,
        seed=seed,
        evaluations=1,
        tuning=tuning,
        out=out,
        overwrite=True,
        progress=False,
        **{budget.unit: budget.amount},
    )
    with RunOutput(config) as output:
        return train_model(
            model or work.model(seed), work.data, output.resolved_config(), output
        ).summary


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "least": min(values), "most": max(values)}


def publish(results: dict) -> None:
    if WORLD.is_leader:
        print(json.dumps(results, indent=2))
