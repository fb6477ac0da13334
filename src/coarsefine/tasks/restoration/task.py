"""The task of restoring clean samples from corrupted ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array
from coarsefine.grids.resample import resample
from coarsefine.tasks.base import Pair
from coarsefine.tasks.metrics import Metrics
from coarsefine.tasks.pictures import centre_picture
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.metrics import psnr, ssim
from coarsefine.tasks.values import FieldRegression

TILES, OVERLAP = {1: 2**16, 2: 592, 3: 176}, 72
"""By the number of axes. The overlap covers the reach of the built-in networks, 32 cells."""


class RestorationTask(FieldRegression):
    """The targets are clean samples. The task is stored as a field, beside its `corruption`."""

    allows_gaps = False
    tied_to_cells = True
    shows_examples = True
    mismatch_remedy = (
        "Pad its convolutions, give it the target's channels, and have it enlarge the grid by the "
        "task's scale."
    )

    def __init__(self, corruption: Corruption) -> None:
        super().__init__()
        self.corruption = corruption

    def coarse_batch(self, batch: Batch) -> Batch:
        return self.corruption.degraded_anew(batch)

    def corrupted(self, batch: Batch, training: bool) -> Batch:
        corrupt = self.corruption.corrupt if training else self.corruption.corrupt_repeatably
        return batch.with_inputs(corrupt(batch.inputs))

    def default_metrics(self, columns: Sequence[object], has_user_loss: bool) -> Metrics:
        return Metrics({"psnr": partial(self._mean, psnr), "ssim": partial(self._mean, ssim)})

    def examples(self, inputs: Tensor, pair: Pair) -> list[dict[str, Any]]:
        outputs, targets = pair
        inputs = resample(inputs, tuple(targets.shape[2:]), "decimate")
        given = {"input": inputs, "restored": outputs, "target": targets}
        parts = {name: self._normalised(x) for name, x in given.items()}
        unscored = {"target"}
        if not self.corruption.low <= inputs.mean() <= self.corruption.high:
            unscored.add("input")  # They are in other units than the targets.
            parts["input"] = (inputs - inputs.min()) / (inputs.max() - inputs.min())
        examples: list[dict[str, Any]] = [{} for _ in targets]
        for name, samples in parts.items():
            scored = name not in unscored and samples.shape == targets.shape
            scores = psnr(samples, parts["target"]).tolist() if scored else [None] * len(samples)
            for example, sample, score in zip(examples, samples, scores, strict=True):
                example[name] = centre_picture(sample) | {"psnr": score}
        return examples

    def result_dtype(self, input_dtype: np.dtype) -> np.dtype:
        """Return the dtype of a restored sample: its input's, or after pairs, their targets'."""
        return np.dtype(self.corruption.dtype if self.corruption.paired else input_dtype.name)

    def decode(self, scores: Tensor, input_dtype: np.dtype | None = None) -> Array:
        values = super().decode(scores)
        if input_dtype is None:
            return values
        if (dtype := self.result_dtype(input_dtype)).kind in "iu":
            limits = np.iinfo(dtype)
            values = values.round().astype(np.float64).clip(limits.min, limits.max)
        return values > 0.5 if dtype.kind == "b" else values.astype(dtype, copy=False)

    def default_tiling(self, dims: int) -> tuple[int, int]:
        return TILES.get(dims, TILES[3]), OVERLAP

    def expected_scale(self) -> tuple[float, float] | None:
        low, high = self.corruption.low, self.corruption.high
        return None if self.corruption.paired else ((low + high) / 2, (high - low) / 4)

    def _mean(self, measure: Callable[[Tensor, Tensor], Tensor], *pair: Tensor) -> Tensor:
        # One sample at a time stays in the processor's cache.
        return torch.cat(list(map(measure, *(self._normalised(x).split(1) for x in pair)))).mean()

    def _normalised(self, x: Tensor) -> Tensor:
        """Return `x` scaled to a range of 0 to 1. Whole-number data saturates, as in `decode`."""
        x, corruption = x.float(), self.corruption
        if corruption.limits is not None:
            x = x.clamp(*corruption.limits)
        return (x - corruption.low) / (corruption.high - corruption.low)
