"""From each split's arrays of inputs and targets, in any file format, to a catalogue."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.cases import open_cases
from coarsefine.data.columns import SampleList
from coarsefine.data.rows import Array, Rows, is_small, subset
from coarsefine.data.sources import LONG_SCAN, check_finite, check_sample_fits
from coarsefine.data.tiles import cut_into_tiles
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.arrays.axes import axis_like, channels_first, guess_channel_axis
from coarsefine.io.catalogue import Catalogue, Part, Split
from coarsefine.io.description import Description
from coarsefine.io.missing import nodata_of, with_nan


def catalogue_of(
    layout: str,
    pairs: dict[str, tuple[Rows, Rows]],
    path: Path,
    options: ReadOptions,
    like: Description | None,
    groups: Mapping[str, Rows] | None = None,
    files: Mapping[str, Sequence[Path]] | None = None,
) -> Catalogue:
    """Check each split's arrays, move their channels first, and return their catalogue.

    `groups` are the arrays that the option `group` names, and `files` has each sample's file.
    """
    if options.own_scale:
        raise CoarsefineError("--own-scale is for a folder with a file for each sample.")
    if options.spacing is not None:
        raise CoarsefineError("Arrays do not say how large their cells are. Leave --spacing out.")
    restoring = options.restoration is not None
    as_cases = not restoring and (like.patches if like else options.patch is not None)
    if restoring:
        # Class labels are of no use, and the samples are then their own targets.
        pairs = {split: (x, x if y.size == len(x) else y) for split, (x, y) in pairs.items()}
    kind = None
    if (nodata := nodata_of(options, like)) is not None:
        kind = _kind_of_maps(*next(iter(pairs.values())), like.task.name if like else options.task)
        pairs = {
            split: (with_nan(x, nodata), with_nan(y, nodata) if kind == "field" else y)
            for split, (x, y) in pairs.items()
        }
    first = next(iter(pairs.values()))
    axis: str | None = options.channel_axis
    if like is not None:
        axis = axis_like(first[0], like, axis)
    elif axis is None:
        axis = guess_channel_axis(*first)
    names = _class_names([y for _, y in pairs.values()], path)
    parts = {}
    for split, (x, y) in pairs.items():
        if y.ndim == 0 or x.ndim == 0 or len(x) != len(y) or 0 in (x.size, y.size):
            raise CoarsefineError(
                f"The {split} split of {path} has inputs of {format_shape(x.shape)} and targets of "
                f"{format_shape(y.shape)}. Give one target for each input, with samples along the "
                "first axis."
            )
        y = y if names is None else np.searchsorted(names, y[:])
        x = channels_first(x, axis)
        if like is None and options.size not in (None, list(x.shape[2:])):
            raise CoarsefineError("--size is for image files. Arrays are read at their own size.")
        if restoring:
            y = channels_first(y, _target_channel_axis(y, x, axis))
        elif y.ndim == x.ndim and (axis == "last" or y.shape[1:] == (*x.shape[2:], 1)):
            y = channels_first(y, "last")
        if not (as_cases or options.patch):  # Those are checked patch by patch.
            check_sample_fits(x.shape[1:])
            for role, array in ("inputs", x), ("targets", y):
                allows_nan = nodata is not None and (role == "inputs" or kind == "field")
                # `load` scans the long ones, and remembers that.
                if array.size <= LONG_SCAN and not allows_nan:
                    check_finite(array, f"{split} {role} in {path}")
        part = _cases_part(x, y, f"{path}, {split}") if as_cases else _part(x, y)
        if restoring and (patch := options.patch_edges) is not None:
            part = replace(part, load=partial(_cut, part.load, patch, split))
        numbers = (
            _group_numbers(groups[split], len(x), options) if groups and split in groups else None
        )
        own_files = files[split] if files else None
        parts[split] = replace(part, arrays=(x, y), groups=numbers, files=own_files)
    return Catalogue(
        layout,
        parts,
        kind,
        names,
        channel_axis=axis,
        missing=nodata is not None,
        choices={"unpack": options.unpack is not False},
        patches=as_cases,
    )


def _kind_of_maps(inputs: Rows, targets: Rows, task: object) -> str | None:
    """Return "field" or "segment" if the targets are one of those, which may have missing cells."""
    if task is not None:
        return str(task) if task in ("field", "segment") else None
    if targets.ndim < 3 and not (targets.ndim == 2 and targets.shape[1] == max(inputs.shape[1:])):
        return None
    return "field" if targets.dtype.kind == "f" else "segment"


def _group_numbers(groups: Rows, count: int, options: ReadOptions) -> Array:
    """Return a value for each sample. If each has a row, equal rows are a group."""
    if groups.ndim == 0 or len(groups) != count or not is_small(groups):
        raise CoarsefineError(
            f"The array {options.group} is {format_shape(groups.shape)}. For --group it must have "
            f"a value or a short row for each of the {count:,} samples."
        )
    rows = np.asarray(groups[:]).reshape(count, -1)
    return np.array([" ".join(map(str, row)) for row in rows.tolist()])


def _cut(load: Callable[[Array], Split], patch: list[int], name: str, rows: Array) -> Split:
    return cut_into_tiles(load(rows), patch, name, None)


def _cases_part(inputs: Rows, targets: Rows, name: str) -> Part:
    cases = list(open_cases((inputs, targets), name, None))

    def load(rows: Array) -> Split:
        chosen = [cases[row] for row in rows]
        names = [case.name for case in chosen]
        return SampleList([case.inputs for case in chosen], names), SampleList(
            [case.targets for case in chosen], names
        )

    return Part(len(cases), load)


def _target_channel_axis(targets: Rows, inputs: Rows, axis: str) -> str:
    """Return the targets' channel axis. With one channel, either array may lack that axis."""
    if targets.ndim < inputs.ndim:
        return "none"
    if axis != "none":
        return axis
    return "first" if targets.shape[1] == 1 else "last"


def _class_names(targets: list[Rows], path: Path) -> list[str] | None:
    texts = [y for y in targets if y.dtype.kind == "U"]
    if texts and len(texts) < len(targets):
        raise CoarsefineError(f"{path} has text labels in only some splits. Use one kind in all.")
    return sorted({str(name) for y in texts for name in np.unique(y[:])}) or None


def _part(inputs: Rows, targets: Rows) -> Part:
    are_classes = targets.dtype.kind in "biu" and targets.size == len(targets)
    return Part(
        len(inputs),
        lambda rows: (subset(inputs, rows), subset(targets, rows)),
        labels=np.asarray(targets[:]).reshape(-1) if are_classes else None,
        vectors=np.asarray(targets[:]) if targets.ndim == 2 and is_small(targets) else None,
    )
