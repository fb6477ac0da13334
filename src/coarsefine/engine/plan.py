"""A plan: what a method decides, as plain data that the loop carries out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from coarsefine.grids.level import Level


@dataclass(frozen=True)
class Stage:
    level: Level
    share: float
    """The part of the budget spent here. A plan's shares add up to one."""
    batch_size: int
    estimator: str = "one-level"

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Stage":
        return cls(**{**stored, "level": Level(**stored["level"])})


Plan = tuple[Stage, ...]
