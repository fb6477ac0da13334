"""The settings that a run stored. On resuming they take the place of every default.

So a run goes on as it began, whatever a later release would choose. An option that the user gives
is never replaced: if it differs, the run's identity refuses it.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from coarsefine import methods
from coarsefine.config.budget import UNITS
from coarsefine.config.optimizers import OPTIMIZERS
from coarsefine.config.options import identity_of, names_of, values_of
from coarsefine.config.reading import ReadOptions
from coarsefine.config.restoration import INTACT, Restoration, as_restoration
from coarsefine.config.training import TrainConfig
from coarsefine.data.augment import Augment
from coarsefine.io.classes import mask_values_of
from coarsefine.io.description import Description
from coarsefine.planning.batch_size import BatchSizes
from coarsefine.runs.identity import stored_loss
from coarsefine.training.events import Event


@dataclass(frozen=True)
class StoredSettings:
    identity: dict[str, Any]
    start: Event
    """The run's first event."""
    failures: Collection[str] = ()
    """The events that have ended it: "diverged", "damaged" or both."""

    @property
    def data(self) -> Description:
        return Description.from_dict(self.start["data"])

    @property
    def model(self) -> dict[str, Any]:
        """The model's name, and a built-in network's arguments."""
        return self.start["model"]

    @property
    def batch_sizes(self) -> BatchSizes:
        return BatchSizes(self.start["batch_size"], self.start["evaluation_batch_size"])

    @property
    def augment(self) -> Augment | None:
        """It is None too for a subclass with further fields, which has to be given again."""
        if (stored := self.identity["Augment"]) == "not used":
            return None
        values = json.loads(stored)
        return Augment(**values) if values.keys() == set(names_of(Augment)) else None

    def complete(self, config: TrainConfig, left_out: Collection[str] = ()) -> TrainConfig:
        """Return `config` with the stored values of the options that are `left_out` or None."""
        identity, budget = self.identity, self.start["budget"]
        stored = {name: identity[name] for name in identity_of(config) if name in identity}
        stored |= {"task": self.data.task_name, "augment": self.augment}
        stored["average"] = bool(identity.get("average"))
        stored["loss"] = stored_loss(identity)
        stored["patch"] = self.start["patch"]
        if self.start["method"]["name"] in methods.METHODS:
            stored["method"] = self.start["method"]
        if all(getattr(config, unit) is None for unit in UNITS):
            stored[budget["unit"]] = budget["amount"]
        if not callable(config.optimizer) and identity["optimizer"].lower() in OPTIMIZERS:
            stored["optimizer"], stored["lr"] = identity["optimizer"].lower(), identity["lr"]
            stored["weight_decay"] = json.loads(identity.get("optimizer's weight_decay", "null"))
        config = _filled(config, stored, left_out)
        return replace(config, method=self._method(config.method), task=self._task(config.task))

    def complete_reading(self, options: ReadOptions) -> ReadOptions:
        """Return `options` with what the reader had chosen by itself."""
        data = self.data
        stored: dict[str, Any] = {"task": data.task_name, "own_scale": data.own_scale}
        stored |= {"channel_axis": data.channel_axis, "patch": self.start["patch"]}
        stored |= {"nodata": data.missing_value, **self._corruption(options.task)}
        if data.task.kind == "segment" and not (data.painted_masks or data.mask_values):
            stored["ignore_index"] = data.task.ignored
        if data.task.kind == "segment":
            names = mask_values_of(data.task, data.class_names, data.painted_masks)
            background = data.task.background
            stored["background"] = "none" if background is None else names[background]
        if data.image_dtype is not None and data.corruption is None and not data.patches:
            stored["size"] = data.input_shape[1:]  # Each sample was a file.
        # Before volumes were resampled or cut into patches, all were padded to one size.
        options = replace(options, pads_volumes="spacing" not in self.start["data"])
        options = replace(options, axis_is_stored=options.channel_axis is None)
        return (
            data.reading(options.filled_in(stored))
            if options.task in (None, data.task_name)
            else options
        )

    def _method(self, given: Any) -> Any:
        """Give the stored options to a method that is given by its name or as a mapping."""
        stored = self.start["method"]
        options = {"name": given} if isinstance(given, str) else given
        if isinstance(options, Mapping) and options.get("name") == stored["name"]:
            return {**stored, **options}
        return given

    def _task(self, given: str | Restoration | None) -> str | Restoration | None:
        restoration = as_restoration(given)
        return _filled(restoration, self._corruption(restoration.kind)) if restoration else given

    def _corruption(self, kind: object) -> dict[str, Any]:
        """Return the stored options of `Restoration`, unless another `kind` is asked for."""
        corruption = self.data.corruption
        if corruption is None or kind not in (None, corruption.kind):
            return {}
        options = {} if corruption.paired else {name: getattr(corruption, name) for name in INTACT}
        return options | {"value_range": [corruption.low, corruption.high]}


def _filled(options: Any, stored: dict[str, Any], left_out: Collection[str] = ()) -> Any:
    values = values_of(options)
    missing = {name: stored[name] for name in stored if name in left_out or values[name] is None}
    return replace(options, **missing)
