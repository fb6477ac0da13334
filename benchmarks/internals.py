"""All that the benchmarks use of coarsefine beyond its public surface. No other module does.

Most need only `load_workload` and `train`. Together they do what `coarsefine train` does, but read
the data once for many runs.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn

import coarsefine as cf
from coarsefine.cli.commands.demo import letters
from coarsefine.cli.main import main as command
from coarsefine.cli.options import ModelOptions
from coarsefine.cli.workload import assemble
from coarsefine.comparison import search
from coarsefine.comparison.record import processor
from coarsefine.comparison.speedup import Bounds, median, time_to_reach
from coarsefine.comparison.study import TUNING_SEED
from coarsefine.comparison.trials import Workload as Loaded
from coarsefine.config.options import names_of
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.batch import Batch
from coarsefine.data.cases import open_cases
from coarsefine.data.columns import SampleList
from coarsefine.data.entry import Entry
from coarsefine.data.store import Store
from coarsefine.estimators.multilevel import telescope
from coarsefine.grids.level import Level, coarsened
from coarsefine.grids.resample import resample
from coarsefine.grids.spacing import at_level
from coarsefine.io.catalogue import stacked_pair
from coarsefine.io.loading import load as load_data
from coarsefine.methods.auto import constants as planner_constants
from coarsefine.models import build as build_model
from coarsefine.models.cosmoflow import MLPerfCosmoFlow
from coarsefine.models.resnet import ResNet, layer_sizes
from coarsefine.optim.schedule import LONG_DECAY, lr_share
from coarsefine.report.layers import pipeline_summaries
from coarsefine.report.plots import COLOURS, GREY, png, styled
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model
from coarsefine.runtime.devices import choose_device, device_name, has_bfloat16
from coarsefine.runtime.distributed import world
from coarsefine.runtime.process import process_tuned
from coarsefine.surgery.cuts import Chain
from coarsefine.surgery.memory_format import crashes_channels_last
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.training.preparation import TrainingData


def load_workload(path: Path, **options) -> Loaded:
    """Return the model, data and recipe that `coarsefine train` would use with these options."""
    model, reading = (
        kind(**{name: options.pop(name) for name in names_of(kind) if name in options})
        for kind in (ModelOptions, ReadOptions)
    )
    return assemble(path, model, Recipe(**options), reading).workload


def python_workload(make_model: Callable[[], nn.Module], train, val, **options) -> Loaded:
    """Return the workload that `fit` would be given with these arguments."""
    recipe = Recipe(**options)
    return Loaded(make_model, TrainingData.of(train, val, recipe), recipe)


def train(
    work: Loaded, seed: int, model: nn.Module | None = None, recovers: bool = True, **options
) -> cf.Run:
    """Train quietly with options of `fit`, and evaluate only at the end.

    The model is a new one unless given. Unless the run `recovers`, a divergence ends it.
    """
    config = TrainConfig.of(work.recipe, seed=seed, evaluations=1, progress=False, **options)
    with warnings.catch_warnings(action="ignore"), RunOutput(config, recovers) as output:
        model = work.model(seed) if model is None else model
        return train_model(model, work.data, output.resolved_config(), output)


def with_data(work: Loaded, **splits) -> Loaded:
    """Return the workload with other data for `train` or `val`."""
    return replace(work, data=replace(work.data, **splits))


def with_network(work: Loaded, is_deeper: bool, **options) -> Loaded:
    """Return the workload with other options of its built-in network, or that for the full grid."""
    make_model = (is_deeper and work.make_deeper_model) or work.make_model
    if options:
        make_model = partial(make_model, options=make_model.keywords["options"] | options)
    return replace(work, make_model=make_model)


def with_shrunk_inputs(work: Loaded, factor: int) -> Loaded:
    """Return the workload with smaller samples, and a network that is built for them."""

    def shrunk(split):
        inputs, targets = stacked_pair(split)
        grid = tuple(edge // factor for edge in inputs.shape[2:])
        rows = (torch.tensor(inputs[row : row + 1]).float() for row in range(len(inputs)))
        return torch.cat([resample(row, grid, "mean") for row in rows]), targets

    train, val = shrunk(work.data.train), shrunk(work.data.val)
    work = with_data(work, train=train, val=val, key=None)
    return with_network(work, is_deeper=False, grid=list(train[0].shape[2:]))


def with_first_samples(work: Loaded, count: int) -> Loaded:
    """Return the workload with no more than so many training samples."""
    train = tuple(torch.tensor(part[:count]) for part in stacked_pair(work.data.train))
    return with_data(work, train=train, key=None)


def with_short_validation(work: Loaded) -> Loaded | None:
    """Return the workload with one validation sample, or None unless windows slide over them."""
    val = work.data.val
    if val is None or not isinstance(val[0], SampleList):
        return None
    return with_data(work, val=open_cases(val, "val", None)[:1])


def as_model_inputs(predictor, volume: Tensor) -> Tensor:
    """Return a batch of one raw sample, scaled as a loaded run's model takes it."""
    trained = predictor.trained
    cells = replace(trained.preprocessing, grid=None).apply(volume[0].numpy())
    return trained.preprocessor.inputs(Batch.of_inputs(torch.as_tensor(cells)[None])).inputs


def restricted_inputs():
    """Return a context in which a restoration's coarse inputs are not degraded anew."""
    return patch.object(Corruption, "degraded_anew", lambda _, batch: batch)


def telescoped_mse(model: nn.Module, batches: list[tuple]) -> Tensor:
    """Return MGE's sum for a batch `(inputs, targets)` for each level, all at full resolution.

    Decimation keeps the first cell of each pair.
    """

    def first_cells(x: Tensor, axis: int, edge: int) -> Tensor:
        return x.index_select(axis, torch.arange(0, x.shape[axis], x.shape[axis] // edge))

    grid = tuple(batches[0][1].shape[2:])
    grids = [coarsened(grid, 2**n) for n in range(len(batches))]
    levels = [Level(one, one, "decimate") for one in grids]
    entries = Entry("input", "field", 0), Entry("input", "other", 1), Entry("target", "field")
    with patch("coarsefine.grids.resample._decimate", first_cells):
        pairs = zip(batches, levels, strict=True)
        parts = [[Batch((*inputs, y), entries).at(level)] for (inputs, y), level in pairs]
        terms = telescope(levels, parts, chunked=False, seed=0)
    return sum(
        t.weight * nn.functional.mse_loss(t.batch.call(model), t.batch.targets) for t in terms
    )


def split_model(model: nn.Module, inputs: Tensor, cut: str) -> list[nn.Module]:
    """Return the two stages of a model whose first stage ends with the module `cut`."""
    chain = Chain(model, Batch.of_inputs(inputs))
    return chain.pieces([chain.find(cut)])


def cpu_has_bfloat16() -> bool:
    return has_bfloat16(torch.device("cpu"))


def cpu_name() -> str:
    return processor(torch.device("cpu")) + (", bfloat16" if cpu_has_bfloat16() else "")
