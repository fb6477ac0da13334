"""The samples that a reader found in some files, before they are decoded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coarsefine.data.columns import Column, stacked
from coarsefine.data.rows import Array, Rows
from coarsefine.tasks.task import TORCH_IGNORE

PADDING = TORCH_IGNORE
"""The label around a mask that was padded to the common grid."""

Pair = tuple[Rows, Rows]
Split = tuple[Column, Column]
"""The inputs and the targets of one split."""


def stacked_pair(split: Split) -> Pair:
    """Return a split from which no patches are cut, as its two arrays."""
    return stacked(split[0]), stacked(split[1])


def spatial_axes(split: Split) -> int:
    return split[0].ndim - 2


@dataclass(frozen=True)
class Part:
    """One split, not yet decoded."""

    count: int
    load: Callable[[Array], Split]
    """Decodes the samples with the given ascending numbers: inputs channels first, and targets."""
    labels: Array | None = None
    """Each sample's class, so that a split can keep the classes in proportion."""
    has_classes: bool = False
    """Whether `labels` are certainly classes."""
    vectors: Array | None = None
    """Each sample's targets, if they are a short vector."""
    arrays: Pair | None = None
    """The inputs and the targets, if they are arrays and not a file for each sample."""
    files: Sequence[Path] | None = None
    """Each sample's file, where the samples are in several."""
    groups: Array | None = None
    """Each sample's value in the column or array that the option `group` names."""
    cases: Array | None = None
    """Each sample's folder, if the files lie in a folder for each patient or other case."""


@dataclass(frozen=True)
class Catalogue:
    """The splits of a data set, and what its files say about the samples."""

    layout: str
    parts: dict[str, Part]
    """By split: "train", "val" or "test". Data that is not split is all "train"."""
    kind: str | None = None
    """The task, where the layout tells it."""
    class_names: list[str] | None = None
    channel_axis: str | None = None
    """Where arrays had their channels. None for image files."""
    target_names: list[str] | None = None
    rate: int | None = None
    """The sample rate of recordings, in Hz."""
    own_scale: bool = False
    """Whether each file is standardised by itself."""
    patch: list[int] | None = None
    """The size of the samples into which files were cut, if they were."""
    for_patches: bool = False
    """Whether the samples keep their own sizes, and the model takes random patches of them."""
    padded: bool = False
    """Whether label maps hold `PADDING` around the smaller samples, or on missing cells."""
    fitting: str | None = None
    """As in `Description`."""
    spacing: list[float] | None = None
    ignore_index: int | None = None
    """The label that the data itself declares to mean unlabelled."""
    channel_files: bool = False
    """Whether each channel has a file of its own, named as in nnU-Net."""
    missing: bool = False
    """Whether inputs and fields may hold NaN for missing cells."""
    nodata: float | None = None
    """The value that every file's tag names, if they agree on one."""
    image_dtype: str | None = None
    """The type of the image files, if they were converted to hold NaN."""
    linked_files: Sequence[Path] = ()
    """Files that hold some of the values, and may lie outside the data's folder."""
    choices: Mapping[str, Any] = field(default_factory=dict)
    """The values that the reader has settled on for options that may be left out."""

    @property
    def validation(self) -> str | None:
        """The name of the data's own validation split, if it has one."""
        return next((split for split in ("val", "test") if split in self.parts), None)
