"""Scores a finished run on data, but for the samples that it has trained on."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.config.options import from_values
from coarsefine.config.reading import ReadOptions
from coarsefine.config.restoration import Restoration
from coarsefine.config.tuning import Tuning
from coarsefine.data.batch import Batch
from coarsefine.data.cases import open_cases
from coarsefine.data.opening import open_samples
from coarsefine.data.patches import PatchSamples
from coarsefine.data.samples import Samples
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError
from coarsefine.inference.trained_run import CHECKED_SAMPLES, TrainedRun
from coarsefine.io.catalogue import Split, stacked_pair
from coarsefine.io.folders.masks import are_colours
from coarsefine.io.labels import (
    binarised,
    ignore_padding,
    is_black_and_white,
    labels_of,
    relabelled,
    renumbered,
)
from coarsefine.io.loading import open_splitter
from coarsefine.io.splits import Splitter
from coarsefine.runtime.devices import without_tf32
from coarsefine.tasks.problem import check_problem
from coarsefine.tasks.restoration.pairs import for_scoring
from coarsefine.tasks.step import StepTask
from coarsefine.training.evaluation import score


def evaluate(
    trained: TrainedRun, path: Path, options: ReadOptions, split: str | None
) -> dict[str, Any]:
    """Score the model on a data set. Return what `coarsefine evaluate --json` prints."""
    trained.check_one_input()
    # The cache has the fingerprints of the run's own files, unless the run did without it.
    flags, usual = trained.split.folder.read_config(), Tuning()
    uses_cache = all(
        flags.get(n) == getattr(usual, n) for n in ("cache", "cache_dir", "cache_limit_gb")
    )
    store = Store(disk_gb=usual.cache_limit_gb if uses_cache else 0)
    splitter = open_splitter(path, options, store, trained.data)
    catalogue = splitter.catalogue
    split, data, names = _held_out_data(trained, splitter, path, split)
    preprocessor = replace(trained.preprocessor, fills_missing=catalogue.missing)
    corruption = trained.data.corruption
    samples: Samples
    if catalogue.patches:
        cases = open_cases(data, split, None)
        samples = PatchSamples(cases, tuple(trained.data.input_shape[1:]), catalogue.missing)
        trained.check_scale((case.name, case.inputs) for case in cases[:CHECKED_SAMPLES])
    else:
        data = stacked_pair(data)
        trained.check_rows(data[0])
        if corruption is not None:
            data, corruption = for_scoring(corruption, data, str(path))
        samples = open_samples(data, split, None)
    known = trained.data.known_targets
    problem = check_problem(
        trained.model, samples, None, preprocessor, known, corruption, str(path)
    )
    forward = partial(Batch.call, model=trained.model)
    with without_tf32(problem.device):
        sums = score(
            trained.model, forward, problem, samples, trained.batch_size, growth=trained.growth
        )
    found: dict[str, Any] = {"split": split, "samples": samples.count, "metrics": sums.result()}
    if sums.classes is not None and problem.task.spatial:
        classes, dice = sums.classes.dice_of_cases()
        each = zip(names, dice.tolist(), strict=True)
        found["cases"] = [
            {"sample": name, "dice": dict(zip(classes, scores, strict=True))}
            for name, scores in each
        ]
    return found


def scoring_options(trained: TrainedRun, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `fit` with which the run was scored, as far as it has stored them."""
    data, config = trained.data, trained.preprocessor.config
    if "step" in given:
        return {}
    if isinstance(data.task, StepTask):
        raise CoarsefineError(
            "The run was trained with a step, which is not stored. Give it again."
        )
    options = {"task": config.task, "ignore_index": config.ignore_index, "loss": config.loss}
    if data.corruption is not None:
        values = data.task_options()
        options["task"] = from_values(Restoration, values | {"kind": values["task"]})
    return options | {"patch": data.input_shape[1:] if data.patches else None}


def _held_out_data(
    trained: TrainedRun, splitter: Splitter, path: Path, split: str | None
) -> tuple[str, Split, list[str]]:
    """Return the split to score, its data in the run's class numbers, and its sample names."""
    catalogue = splitter.catalogue
    columns = catalogue.target_names
    if columns and trained.data.target_names not in (None, columns):
        raise CoarsefineError(
            f"{path} has the targets {', '.join(columns)}, but the run predicts "
            f"{', '.join(trained.data.target_names or [])}. Give data with the run's targets."
        )
    split, part, rows = splitter.rows_to_score(trained.split.record(splitter), split)
    pair = part.load(rows)

    task, names, known = trained.data.task, catalogue.class_names, trained.data.class_names
    if not task.labelled:  # The reader has put any columns of classes in the run's order.
        names = None
    if names and task.has_label_maps and not are_colours(names):
        # dataset.json only gives the numbers names.
        if known not in (None, names):
            raise CoarsefineError(
                f"{path} numbers its classes as {', '.join(names[:20])}, but the run as "
                f"{', '.join((known or [])[:20])}. Give masks with the run's numbers."
            )
        names = None
    if names and not known and names != [str(n) for n in range(len(names))]:
        raise CoarsefineError(
            f"{path} names its classes, but the run knows them by number. Give numbered labels."
        )
    if names and known:
        if unknown := sorted(set(names) - set(known)):
            raise CoarsefineError(
                f"{path} has the class {unknown[0]!r}, which the run never saw. "
                f"It knows {', '.join(known[:20])}."
            )
        if names != known:
            pair = relabelled(pair, np.array([known.index(name) for name in names]).take)
    ignored = None if trained.data.painted_masks else task.ignored
    if splitter.options.objects:
        pair = binarised(pair, ignored)
    elif task.classes == 2 and is_black_and_white(task, labels_of(pair), ignored):
        pair = binarised(pair)
    values = None if names else trained.data.mask_values
    if values:
        if unknown_values := labels_of(pair) - {*values, trained.data.unlabelled_value}:
            raise CoarsefineError(
                f"The labels of {path} have the value {min(unknown_values)}, which the run "
                f"never saw. It knows {', '.join(map(str, values))}."
            )
        pair = renumbered(pair, values)
    if (catalogue.padded or values) and task.spatial:
        pair = ignore_padding(pair, task)
    has_one_file_each = part.files is not None and len(set(part.files)) == part.count
    names = [
        str(part.files[row] if part.files and has_one_file_each else row) for row in rows.tolist()
    ]
    return split, pair, names
