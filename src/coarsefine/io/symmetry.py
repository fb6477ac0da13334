"""Checks on the training data for whether mirroring or shifting an image changes its target."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coarsefine.data.augment import Augment, flip_and_shift
from coarsefine.data.regions import WHOLE, samples_of
from coarsefine.data.rows import CHUNK_VALUES, Array, Rows, as_tensor, take
from coarsefine.grids.resample import resample
from coarsefine.io.catalogue import Split
from coarsefine.io.description import Description
from coarsefine.io.paths import words

SIDE_WORDS = {"left", "right", "lhs", "rhs", "east", "west", "clockwise", "cw", "ccw", "mirrored"}
FEWEST_SAMPLES, MOST_SAMPLES, READ_VALUES = 32, 768, 2**28
EDGE, PIXEL_EDGE, FILTERS, KERNEL, FOLDS, RIDGE = 64, 8, 32, 5, 4, 0.5
SIGNIFICANT = 3.0
"""In standard errors."""
MOST_LOST = 0.35
"""Of what was learned of a class. Where two classes are mirror images, each loses half or more."""
FEWEST_MASKS, MOST_MASKS, MASK_CELLS = 8, 128, 2**27
ONE_SIDED, LEAST_OFFSET = 0.9, 0.02
"""A class keeps to one side if it is there in this share of the masks, by this share of an edge."""


class Objections(NamedTuple):
    """Why samples should not be mirrored, and why not shifted. None where they may be."""

    flip: str | None = None
    shift: str | None = None


def objections(train: Split, data: Description, shift: float) -> Objections:
    """Return what speaks against mirroring the images, or shifting them by a share of an edge."""
    task, names = data.task, data.class_names or []
    if data.corruption is not None:
        return Objections()
    if not (task.labelled or task.multi_label):
        why = "the targets may be positions or directions"
        return Objections(why, why)
    found = Objections()
    if task.kind == "segment":
        found = Objections(_one_sided_class(train, data))
    elif isinstance(train, tuple) and not task.spatial and len(train[0]) >= FEWEST_SAMPLES:
        found = _by_a_small_model(*train, data, shift)
    for name in (name for name in names if SIDE_WORDS & set(words(name))):
        return found._replace(flip=f"the class {name!r} names a side")
    return found


def _class_name(data: Description, label: int) -> str:
    return repr(data.class_names[label]) if data.class_names else str(label)


def _one_sided_class(train: Split, data: Description) -> str | None:
    """Look for a class that keeps to one side of the middle, or of another class."""
    centres = np.array(list(_centres(train, data.outputs)))
    if len(centres) < FEWEST_MASKS:
        return None
    present = (~np.isnan(centres)).sum(0) >= max(FEWEST_MASKS, len(centres) / 4)
    labels = [label for label in np.flatnonzero(present).tolist() if label > 0]
    offsets = {f"the class {_class_name(data, a)}": centres[:, a] - 0.5 for a in labels}
    for a, b in combinations(labels, 2):
        pair = f"the class {_class_name(data, a)}, beside {_class_name(data, b)},"
        offsets[pair] = centres[:, a] - centres[:, b]
    for subject, values in offsets.items():
        values = values[~np.isnan(values)]
        sides = (values > LEAST_OFFSET).sum(), (values < -LEAST_OFFSET).sum()
        if max(sides) >= max(FEWEST_MASKS, len(centres) / 4, ONE_SIDED * len(values)):
            return f"{subject} keeps to one side"
    return None


def _centres(train: Split, classes: int) -> Iterator[Array]:
    """Yield for some masks where each class's centre lies, from 0 at the left to 1, or NaN."""
    masks = samples_of(train[1]) if isinstance(train, tuple) else [case.targets for case in train]
    cells = 0
    for row in np.random.default_rng(0).permutation(len(masks))[:MOST_MASKS].tolist():
        if (cells := cells + math.prod(masks[row].shape)) > MASK_CELLS:
            return
        labels = np.asarray(masks[row][WHOLE]).astype(np.int64)
        across = np.broadcast_to(
            (np.arange(labels.shape[-1]) + 0.5) / labels.shape[-1], labels.shape
        )
        counts = (labels >= 0) & (labels < classes)
        sizes = np.bincount(labels[counts], minlength=classes)
        totals = np.bincount(labels[counts], across[counts], classes)
        yield np.where(sizes > 0, totals / sizes.clip(min=1), np.nan)


def _by_a_small_model(inputs: Rows, targets: Rows, data: Description, shift: float) -> Objections:
    """Fit ridge regressions on random features, with and without each augmentation.

    If one changes the answer, training with it predicts held-out samples far worse.
    """
    count = min(MOST_SAMPLES, max(FEWEST_SAMPLES, READ_VALUES // math.prod(inputs.shape[1:])))
    rows = np.sort(np.random.default_rng(0).permutation(len(inputs))[:count])
    labels = as_tensor(take(targets, rows)).reshape(len(rows), -1)
    if data.task.labelled:
        labels = labels == torch.arange(data.outputs)
    images, truth = _small_images(inputs, rows), labels.double()
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(len(images), 2, generator=generator)
    filters = torch.randn(FILTERS, 1, KERNEL, KERNEL, generator=generator)
    shifted, _ = flip_and_shift(Augment((), shift), images, truth, False, draws)
    plain, *changed = (_features(x, filters) for x in (images, images.flip(-1), shifted))
    folds = torch.randperm(len(images), generator=generator) % FOLDS

    errors = _held_out_errors([plain], truth, folds)
    gains = (truth - truth.mean(0)).square() - errors
    if _standard_errors(gains.sum(1, keepdim=True)) < SIGNIFICANT - 1:
        why = "a quick check could not show that it leaves the classes as they are"
        return Objections(why, None)

    def objection(features: Tensor) -> str | None:
        losses = _held_out_errors([plain, features], truth, folds) - errors
        is_harmed = (losses.mean(0) > MOST_LOST * gains.mean(0)) & (gains.mean(0) > 0)
        harmed = (is_harmed & (_standard_errors(losses) > SIGNIFICANT)).nonzero()
        if len(harmed) == 0:
            return None
        return f"it makes the class {_class_name(data, int(harmed[0]))} look like another"

    return Objections(*map(objection, changed))


def _small_images(inputs: Rows, rows: Array) -> Tensor:
    chunks = np.array_split(rows, math.ceil(len(rows) * math.prod(inputs.shape[1:]) / CHUNK_VALUES))
    grid = tuple(min(EDGE, edge) for edge in inputs.shape[2:])
    parts = [resample(as_tensor(take(inputs, some)), grid).float() for some in chunks if len(some)]
    images = torch.cat(parts)
    images = (images - images.nanmean((0, 2, 3), keepdim=True)).nan_to_num(0)
    return images / images.std((0, 2, 3), keepdim=True).clamp(min=1e-30)


def _features(images: Tensor, filters: Tensor) -> Tensor:
    """Return coarse pixels, which tell where things are, and pooled filters, which tell what."""
    features = [resample(images[:, :3], (PIXEL_EDGE, PIXEL_EDGE), "mean").flatten(1)]
    grey, filters = images.mean(1, keepdim=True), filters - filters.mean((2, 3), keepdim=True)
    for factor, stride in (1, 2), (2, 1), (4, 1):
        x = resample(grey, tuple(max(1, edge // factor) for edge in grey.shape[2:]), "mean")
        x = F.pad(x, [KERNEL // 2] * 4, mode="replicate")
        for some in zip(
            *(_pooled(F.conv2d(part, filters, stride=stride)) for part in x.split(32)), strict=True
        ):
            features.append(torch.cat(some))
    return torch.cat(features, 1).double()


def _pooled(responses: Tensor) -> tuple[Tensor, Tensor]:
    responses = responses.flatten(2).relu_()
    return responses.amax(2), responses.square_().mean(2).sqrt()


def _held_out_errors(versions: list[Tensor], truth: Tensor, folds: Tensor) -> Tensor:
    """Return the squared errors on the first of `versions`, of models that are fitted to all."""
    std, mean = torch.std_mean(versions[0], 0)
    versions = [(x - mean) / std.clamp(min=1e-6) for x in versions]
    errors = torch.empty_like(truth)
    for fold in range(FOLDS):
        held = folds == fold
        x = torch.cat([version[~held] for version in versions])
        y = truth[~held].repeat(len(versions), 1)
        x_mean, y_mean = x.mean(0), y.mean(0)
        x, ridge = x - x_mean, len(versions) * RIDGE * x.shape[1] * torch.eye(x.shape[1])
        weights = torch.linalg.solve(x.T @ x + ridge, x.T @ (y - y_mean))
        errors[held] = ((versions[0][held] - x_mean) @ weights + y_mean - truth[held]).square()
    return errors


def _standard_errors(values: Tensor) -> Tensor:
    """Return by how many standard errors each column's mean is above zero."""
    return values.mean(0) * math.sqrt(len(values)) / values.std(0).clamp(min=1e-30)
