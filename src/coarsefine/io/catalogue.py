"""What a reader found."""

from collections.abc import Callable
from dataclasses import dataclass

from coarsefine.data.rows import Array, Rows
from coarsefine.tasks.task import TORCH_IGNORE

PADDING = TORCH_IGNORE


@dataclass(frozen=True)
class Part:
    """One split, not yet decoded."""

    count: int
    load: Callable[[Array], tuple[Rows, Rows]]
    """Decodes the samples with the given ascending numbers: inputs channels first, and targets."""
    digest: Callable[[], str]
    """Tells this data from other data, wherever it is stored."""
    labels: Array | None = None
    """Each sample's class, so that a split can keep the classes in proportion."""
    named: bool = False
    """Whether `labels` are certainly classes."""


@dataclass(frozen=True)
class Catalogue:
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
    own_scale: bool = False
    padded: bool = False
    """Whether label maps hold `PADDING` around the smaller samples."""

    @property
    def validation(self) -> str | None:
        """The split of its own on which the data is scored."""
        return next((split for split in ("val", "test") if split in self.parts), None)
