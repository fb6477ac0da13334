"""What a run remembers of its data, so that new data can be read in the same way."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from coarsefine.config.options import names_of
from coarsefine.config.reading import ReadOptions
from coarsefine.data.standardise import Standardiser
from coarsefine.grids.level import Grid
from coarsefine.io.preprocessing import Preprocessing
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.task import KnownTargets, Task

PLAIN_CHOICES = {
    "exif": True,
    "alpha": False,
    "masks_beside": False,
    "objects": False,
    "unpack": False,
    "unit_channels": [],
}
"""How files are read for a run that has recorded no other choice."""


@dataclass(frozen=True)
class Description:
    """The task, shapes and scaling of a run's data. It is stored with the run."""

    task: Task
    input_shape: list[int]
    target_shape: list[int]
    class_names: list[str] | None = None
    input_mean: list[float] | None = None
    input_std: list[float] | None = None
    """With `input_mean`, how inputs are standardised. None where they reach the model as given."""
    target_mean: list[float] | None = None
    target_std: list[float] | None = None
    channel_axis: str | None = None
    """Where array files had their channels."""
    image_dtype: str | None = None
    """The bit depth of image files."""
    painted_masks: bool = False
    """Whether masks held 0 and 255 for the classes 0 and 1."""
    target_names: list[str] | None = None
    corruption: Corruption | None = None
    """Set for a restoration task, whose `task` is a field."""
    rate: int | None = None
    """The sample rate of recordings, in Hz."""
    own_scale: bool = False
    """Whether each file was standardised by itself, before `input_mean` and `input_std`."""
    patches: bool = False
    """Whether the shapes are those of random patches, so that predictions slide a window."""
    spacing: list[float] | None = None
    """A cell's edges in training, in millimetres, if the files gave them."""
    channel_files: bool = False
    """Whether each channel had a file of its own, named as in nnU-Net."""
    fitting: str | None = None
    """How files were brought to `input_shape`: "resize", or "pad" with zeros and crop."""
    missing: bool | None = None
    """Whether some cells were missing. None for a run that did not look for no-data tags."""
    nodata: float | None = None
    """The value that marked them, if it is the same in all files and is not NaN."""
    mask_values: list[int] | None = None
    """Each class's value in the masks, if those were grey levels or other scattered numbers."""
    unlabelled_value: int | None = None
    """The value beside those that was ignored."""
    choices: dict[str, Any] = field(default_factory=dict)
    """The values that the reader had settled on for options that may be left out."""
    input_range: list[list[list[float]]] | None = None
    """The lowest and the highest quantiles that the training samples have in each channel."""
    scales_outputs: bool = False
    """Whether the user's model gives standardised targets, which are then scaled back."""
    inputs: list[dict[str, Any]] | None = None
    """The key, kind, shape and dtype of each input that `fit` was given, as in a `Batch`."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Description":
        corruption = Corruption(**stored["corruption"]) if stored.get("corruption") else None
        known = {name: stored[name] for name in names_of(cls) if name in stored}
        return cls(**{**known, "task": Task(**stored["task"]), "corruption": corruption})

    def reading(self, options: ReadOptions) -> ReadOptions:
        """Return `options`, completed so that files are read as the run's own were."""
        return options.filled_in(PLAIN_CHOICES | self.choices)

    def preprocessing(self, size: Sequence[int] | None) -> Preprocessing:
        """Return what was done to each of the run's samples. `size` is the option of that name."""
        grid: Grid | None = tuple(self.input_shape[1:])
        resizes = self.image_dtype is not None and self.corruption is None
        if resizes and self.task.spatial:
            grid = None if size is None else tuple(size) * (len(self.input_shape[1:]) // len(size))
        elif not resizes and self.fitting != "pad":
            grid = None
        in_units = self.choices.get("unit_channels", ())
        return Preprocessing(
            grid=grid, resizes=resizes, own_scale=self.own_scale, unit_channels=in_units
        )

    @property
    def unpacks(self) -> bool:
        return bool(self.choices.get("unpack"))

    @property
    def known_targets(self) -> KnownTargets:
        return KnownTargets(self.names, self.task.background, self.target_std)

    @property
    def task_name(self) -> str:
        return self.corruption.kind if self.corruption else self.task.name

    @property
    def missing_value(self) -> float | None:
        """As the option `nodata` has it."""
        if not self.missing:
            return None
        return math.nan if self.nodata is None else self.nodata

    @property
    def names(self) -> list[str] | None:
        """Of the classes, or of a vector's entries."""
        return self.class_names or self.target_names

    @property
    def outputs(self) -> int:
        """The number of classes, or of a vector's or field's channels."""
        if self.task.classes is not None:
            return self.task.classes
        grid_axes = len(self.input_shape) - 1 if self.task.spatial else 0
        return self.target_shape[0] if len(self.target_shape) > grid_axes else 1

    def standardiser(self) -> Standardiser | None:
        if self.input_mean is None or self.input_std is None:
            return None
        return Standardiser(tuple(self.input_mean), tuple(self.input_std))
