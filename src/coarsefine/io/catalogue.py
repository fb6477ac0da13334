"""The samples that a reader found in some files, before they are decoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coarsefine.data.columns import Column, stacked
from coarsefine.data.rows import Array, Rows
from coarsefine.io.decoding import Decoded
from coarsefine.io.read_settings import ReadSettings
from coarsefine.tasks.base import TORCH_IGNORE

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
    decoded: dict[Path, Decoded] = field(default_factory=dict, repr=False)
    """Files that the reader has decoded already. They are dropped once the splits are loaded."""


@dataclass(frozen=True)
class Catalogue(ReadSettings):
    """The splits of a data set, and what its files say about the samples."""

    layout: str
    parts: dict[str, Part]
    """By split: "train", "val" or "test". Data that is not split is all "train"."""
    kind: str | None = None
    """The task, where the layout tells it."""
    class_names: list[str] | None = None
    patch: list[int] | None = None
    """The size of the samples into which files were cut, if they were."""
    padded: bool = False
    """Whether label maps hold `PADDING` around the smaller samples, or on missing cells."""
    ignore_index: int | None = None
    """The label that the data itself declares to mean unlabelled."""
    linked_files: Sequence[Path] = ()
    """Files that hold some of the values, and may lie outside the data's folder."""
    notes: Sequence[str] = ()
    """What the reader does to the files by its own choice, to tell the user."""

    @property
    def validation(self) -> str | None:
        """The name of the data's own validation split, if it has one."""
        return next((split for split in ("val", "test") if split in self.parts), None)
