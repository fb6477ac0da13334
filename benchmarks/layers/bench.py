"""What the layer-parallel benchmarks share. Each runs under torchrun, on two ranks."""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import yaml

import coarsefine as cf
from coarsefine.cli.options import RecipeOptions
from coarsefine.cli.workload import assemble
from coarsefine.comparison.trials import Workload
from coarsefine.config.budget import Budget
from coarsefine.config.reading import ReadOptions
from coarsefine.runs.run import Output, train_model
from coarsefine.runtime import distributed

warnings.simplefilter("ignore", cf.CoarsefineWarning)
torch.set_num_threads(1)
WORLD = distributed.world()


def workload(data: str, options: str) -> Workload:
    """`options` are those of `coarsefine train`, as YAML."""
    how = RecipeOptions(**yaml.safe_load(options))
    return assemble(Path(data), how, ReadOptions(), cf.Tuning(layout="channels-last"))[0]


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
    recipe = replace(work.recipe, seed=seed, evaluations=1, tuning=tuning)
    model, output = model or work.model(seed), Output(out, overwrite=True, progress=False)
    return train_model(model, work.train, work.val, method, budget, recipe, output).summary


def side_by_side(jobs: Sequence[Callable[[], dict]]) -> list[dict]:
    """The results of jobs that each need one rank, in any order."""
    own = [job() for job in jobs[WORLD.rank :: WORLD.size]]
    return [result for results in WORLD.all_gather(own) for result in results]


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "least": min(values), "most": max(values)}


def publish(results: dict) -> None:
    if WORLD.is_leader:
        print(json.dumps(results, indent=2))
