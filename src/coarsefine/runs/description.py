"""The one description of a run. The checkpoint stores it, and all other records are views of it."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from coarsefine.config.budget import UNITS, Budget
from coarsefine.config.options import flags_of, identity_of, names_of
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.io.description import Description
from coarsefine.planning.batch_size import BatchSizes
from coarsefine.runtime.files import to_json

SPLITS = "training data", "validation data"
"""The keys of `RunDescription.observed` that hold the data's checksums."""


@dataclass(frozen=True)
class RunDescription:
    """All that is settled about a run before it is planned."""

    observed: dict[str, Any]
    """What no option says: the checksums of the model and the data, and what code was given."""
    options: dict[str, Any]
    """Every option by its name, with the value that was given or chosen. None stands for code."""
    left_open: list[str]
    """The options whose values were chosen for this data, and which config.yaml leaves open."""
    data: Description
    model: dict[str, Any]
    """The model's name, and a built-in network's arguments."""
    setup: dict[str, Any]
    """The numbers of parameters and samples, the sizes of a batch and a patch, and the machine."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "RunDescription":
        return cls(**{**stored, "data": Description.from_dict(stored["data"])})

    @property
    def budget(self) -> Budget:
        return Budget.of(*map(self.options.get, UNITS))

    @property
    def batch_sizes(self) -> BatchSizes:
        return BatchSizes(self.setup["batch_size"], self.setup["evaluation_batch_size"])

    def recipe_identity(self) -> dict[str, Any]:
        """Return what all arms of a comparison have in common."""
        return self.observed | self._values_of(Recipe) | {"built-in loss": self.options["loss"]}

    def identity(self) -> dict[str, Any]:
        """Return what all ranks must agree on, and what resuming the run must not change."""
        method = dict(self.options["method"])
        return {
            **self.recipe_identity(),
            "method": method.pop("name"),
            **{f"method's {name}": to_json(value) for name, value in method.items()},
            "budget": f"{self.budget.amount:.12g} {self.budget.unit}",
            **self._values_of(TrainConfig),
            "batch_size": self.setup["batch_size"],
            "lr": self.options["lr"],
        }

    def facts(self) -> dict[str, Any]:
        """Return the fields that the start event and the summary share."""
        return {
            "method": self.options["method"],
            "model": self.model,
            "data": self.data.facts(),
            "loss": self.options["loss"],
            "budget": asdict(self.budget),
            **self.setup,
        }

    def config_file(self) -> dict[str, Any]:
        """Return the contents of config.yaml, which has the options that the command takes."""
        config = self.options | dict.fromkeys(self.left_open)
        for group in TrainConfig, ReadOptions:
            for name in names_of(group) - flags_of(group).keys():
                config.pop(name, None)
        if not math.isfinite(config.get("nodata") or 0):
            config["nodata"] = "nan"  # The file is written by way of JSON, which has no NaN.
        return config

    def _values_of(self, group: type) -> dict[str, Any]:
        """Return the group's options that decide what a run computes, as JSON would hold them."""
        defaults = identity_of(group)
        values = {name: self.options.get(name, default) for name, default in defaults.items()}
        return dict(json.loads(to_json(values)))
