"""Finding the channel axis of an array's samples."""

from dataclasses import replace

import numpy as np

from coarsefine.data.rows import Array, LazyArray, Rows, Slices, mapped
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.description import Description

MAX_GUESSED_CHANNELS = 4
"""An end axis up to this long is taken for channels. Anything else has to be named."""


def guess_channel_axis(inputs: Rows, targets: Rows) -> str:
    """Return "first", "last" or "none", going by the shapes. Refuse shapes that do not tell."""
    shape = inputs.shape[1:]
    if len(shape) < 2:
        return "none"
    first, last = shape[0] <= MAX_GUESSED_CHANNELS, shape[-1] <= MAX_GUESSED_CHANNELS
    if first != last:
        return "first" if first else "last"
    label_map = targets.dtype.kind in "biu" and targets.ndim > 1
    if not first and len(set(shape)) == 1 and not (label_map and targets.shape[1:] == shape[1:]):
        return "none"
    if label_map and not first:
        fits = {"none": shape, "first": shape[1:], "last": shape[:-1]}
        if len(axes := [axis for axis, grid in fits.items() if targets.shape[1:] == grid]) == 1:
            return axes[0]
    raise CoarsefineError(
        f"A sample is {format_shape(shape)}, which does not tell where its channels are. "
        "Say so with --channel-axis first, last or none."
    )


def axis_like(inputs: Rows, like: Description, asked: str | None) -> str:
    """Return the channel axis that gives samples the channels and axes a model was trained on."""
    channels, *grid = like.input_shape
    shape = inputs.shape[1:]
    fits = {
        "none": channels == 1 and len(shape) == len(grid),
        "first": len(shape) == len(grid) + 1 and shape[0] == channels,
        "last": len(shape) == len(grid) + 1 and shape[-1] == channels,
    }
    for axis in [asked] if asked else [like.channel_axis or "first", *fits]:
        if fits[axis]:
            return axis
    raise CoarsefineError(
        f"The array holds {len(inputs) if inputs.ndim else 0} samples of {format_shape(shape)}, "
        f"but the model takes samples of {format_shape(like.input_shape)}. Stack samples along the "
        "first axis, even a single one, and check --channel-axis."
    )


def channels_first(array: Rows, axis: str) -> Rows:
    """Return `array` as (samples, channels, *grid). `axis` is where its channels are now."""
    if array.dtype.kind not in "biuf" or array.ndim < (2 if axis == "none" else 3):
        raise CoarsefineError(
            f"An array of {array.dtype}, {format_shape(array.shape)}, holds no grids of numbers "
            f"with the channel axis {axis!r}. Check --input-key and --channel-axis."
        )
    if axis == "first":
        return array
    moved = mapped(array, lambda x: np.moveaxis(x, -1, 1) if axis == "last" else x[:, None])
    if not (isinstance(array, LazyArray) and isinstance(moved, LazyArray)):
        return moved

    def region(row: int, parts: Slices) -> Array:
        channels, *grid = parts
        if axis == "last":
            return np.moveaxis(array.region(row, (*grid, channels)), -1, 0)
        return array.region(row, tuple(grid))[None]

    return replace(moved, read_region=region)
