"""What a run remembers of its data, so that new data can be read in the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from coarsefine.config.reading import ReadOptions
from coarsefine.config.restoration import INTACT
from coarsefine.data.standardise import Standardiser
from coarsefine.grids.level import Grid
from coarsefine.io.preprocessing import Preprocessing
from coarsefine.io.read_settings import ReadSettings
from coarsefine.tasks.base import KnownTargets, Task
from coarsefine.tasks.kinds import task_from
from coarsefine.tasks.restoration.corruption import Corruption


@dataclass(frozen=True)
class Description(ReadSettings):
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
    painted_masks: bool = False
    """Whether masks held 0 and 255 for the classes 0 and 1."""
    corruption: Corruption | None = None
    """Set for a restoration task, whose `task` is a field."""
    first_label: int = 0
    """It is 1 if the labels start there. Output k is still that of label k."""
    mask_values: list[int] | None = None
    """Each class's value in the masks, if those were grey levels or other scattered numbers."""
    unlabelled_value: int | None = None
    """The value beside those that was ignored."""
    input_range: list[list[list[float]]] | None = None
    """The lowest and the highest quantiles that the training samples have in each channel."""
    scales_outputs: bool = False
    """Whether the user's model gives standardised targets, which are then scaled back."""
    inputs: list[dict[str, Any]] | None = None
    """The key, kind, shape and dtype of each input that `fit` was given, as in a `Batch`."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Description":
        corruption = stored["corruption"] and Corruption(**stored["corruption"])
        fields, task = dict(stored), dict(stored["task"])
        if "outputs" in fields:
            task["classes"] = fields.pop("outputs")
        return cls(**{**fields, "task": task_from(task), "corruption": corruption})

    def facts(self) -> dict[str, Any]:
        """Return the form in a run's summary, which does not count an unused output as a class."""
        facts = asdict(self)
        if self.first_label:
            facts["outputs"] = self.outputs
            facts["task"]["classes"] = self.outputs - self.first_label
        return facts

    def reading(self, options: ReadOptions) -> ReadOptions:
        """Return `options`, completed so that new files are read as the run's were."""
        return options.filled_in(self.choices)

    def task_options(self) -> dict[str, Any]:
        """Return the values of the option `task` and of a restoration's options."""
        options: dict[str, Any] = {"task": self.task_name}
        if corruption := self.corruption:
            options["value_range"] = [corruption.low, corruption.high]
            if not corruption.paired:
                options |= {name: getattr(corruption, name) for name in INTACT}
        return options

    def preprocessing(self, size: Sequence[int] | None) -> Preprocessing:
        """Return what was done to each of the run's samples. `size` is the option of that name."""
        grid: Grid | None = tuple(self.input_shape[1:])
        resizes = self.image_dtype is not None and self.corruption is None and not self.pads
        if resizes and self.task.spatial:
            grid = None if size is None else tuple(size) * (len(self.input_shape[1:]) // len(size))
        elif not resizes and not self.pads:
            grid = None
        in_units = self.choices["unit_channels"]
        return Preprocessing(
            grid=grid,
            resizes=resizes,
            keeps_aspect=self.keeps_aspect,
            own_scale=self.own_scale,
            unit_channels=in_units,
        )

    @property
    def unpacks(self) -> bool:
        return bool(self.choices["unpack"])

    @property
    def known_targets(self) -> KnownTargets:
        return KnownTargets(self.names, self.task.background, self.target_std)

    @property
    def task_name(self) -> str:
        return self.corruption.kind if self.corruption else self.task.name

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
