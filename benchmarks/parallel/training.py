"""Training on one rank or on both, with options that all arms share."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import torch
import yaml

import coarsefine as cf
from benchmarks import internals
from benchmarks.run_setup import Setup


def add_workload_arguments(parser: ArgumentParser, options: str) -> None:
    parser.add_argument(
        "--dataset",
        choices=("cifar10_subset.npz", "mnist_subset.npz"),
        default="cifar10_subset.npz",
    )
    parser.add_argument(
        "--options", default=options, help="those of `coarsefine train`, as YAML (%(default)s)"
    )


def chosen_workload(setup: Setup, args: Namespace, mixed_precision: bool) -> internals.Loaded:
    return workload(setup, args.dataset, mixed_precision, **yaml.safe_load(args.options))


def workload(setup: Setup, name: str, mixed_precision: bool | None, **options) -> internals.Loaded:
    """Load a data set with a fixed layout, under AdamW unless `options` say otherwise."""
    torch.set_num_threads(1)
    # One rank alone generates the data.
    path = internals.world().run_on_leader(lambda: setup.dataset(name))
    tuning = cf.Tuning(layout="channels-last", mixed_precision=mixed_precision)
    return internals.load_workload(path, **{"optimizer": "adamw"} | options, tuning=tuning)


def train(work: internals.Loaded, seed: int, threads: int | None = None, **options) -> dict:
    """Return a run's summary. With `threads` it is on this rank alone, and otherwise on both."""
    tuning = replace(work.recipe.tuning, threads=threads, data_parallel=threads is None)
    return internals.train(work, seed, tuning=tuning, overwrite=True, **options).summary


def events(folder: str) -> list[dict]:
    """Return the events in the first rank's run folder."""

    def read() -> list[dict]:
        return [json.loads(line) for line in Path(folder, "events.jsonl").read_text().splitlines()]

    return internals.world().run_on_leader(read)
