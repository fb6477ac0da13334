"""Checks on the training data for whether mirroring or shifting an image changes its target.

Images are mirrored only on evidence that it does not.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from coarsefine.data.augment import Augment, augmented
from coarsefine.data.batch import Batch
from coarsefine.data.rows import CHUNK_VALUES, Array, Rows, as_tensor, take
from coarsefine.grids.resample import resample
from coarsefine.io.catalogue import Split, stacked_pair
from coarsefine.io.description import Description
from coarsefine.io.paths import words

SIDE_WORDS = {"left", "right", "lhs", "rhs", "east", "west", "clockwise", "cw", "ccw", "mirrored"}
FEWEST_SAMPLES, MOST_SAMPLES, READ_VALUES = 32, 768, 2**28
EDGE, PIXEL_EDGE, FILTERS, KERNEL, FOLDS, RIDGE = 64, 8, 32, 5, 4, 0.5
SIGNIFICANT = 3.0
"""In standard errors."""
MOST_LOST = 0.35
"""Of what was learned of a class. Where two classes are mirror images, each loses half or more."""


class Objections(NamedTuple):
    """Why samples should not be mirrored, and why not shifted. None where they may be."""

    flip: str | None = None
    shift: str | None = None


def objections(train: Split, data: Description, shift: float) -> Objections:
    """Return what speaks against mirroring the images, or shifting them by a share of an edge."""
    task, names = data.task, data.class_names or []
    if data.corruption is not None:
        return Objections()
    if not task.categorical:
        why = "the targets may be positions or directions"
        return Objections(why, why)
    if task.spatial:
        found = Objections("a class in a mask may depend on a side or a direction")
    elif len(train[0]) < FEWEST_SAMPLES:
        found = Objections("there are too few samples to check that it leaves their classes alone")
    else:
        found = _by_a_small_model(*stacked_pair(train), data, shift)
    for name in (name for name in names if SIDE_WORDS & set(words(name))):
        return found._replace(flip=f"the class {name!r} names a side")
    return found


def _class_name(data: Description, label: int) -> str:
    return repr(data.class_names[label]) if data.class_names else str(label)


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
    shifted = augmented(Augment((), shift), Batch.of_inputs(images), draws).inputs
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
