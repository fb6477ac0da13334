"""Where a benchmark finds its data and its stored runs, and at what size it runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

PACKAGE = Path(__file__).parent
RESULTS = PACKAGE / "results"
SIMULATED = PACKAGE.parent / "runs" / "benchmarks"
"""Simulated data sets are kept here, so that the folder of data may be read-only."""
SEEDS = (0, 1, 2)

T = TypeVar("T")


class MissingRequirementError(Exception):
    """The benchmark cannot run here. The message names what it needs."""


@dataclass(frozen=True)
class Setup:
    data: Path | None = None
    """The folder that holds the data sets."""
    results: Path = RESULTS
    """The folder of stored runs."""
    tiny: bool = False

    @classmethod
    def tiny_in(cls, scratch: Path) -> "Setup":
        return cls(scratch / "data", scratch / "results", tiny=True)

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.size(SEEDS, tiny=SEEDS[:1])

    def size(self, full: T, *, tiny: T) -> T:
        """Return whichever of the two values suits this run."""
        return tiny if self.tiny else full

    def dataset(self, name: str) -> Path:
        """Return the path of a data set. A simulated or tiny one is generated on first use."""
        from benchmarks import datasets  # It imports torch.

        if self.data is not None and (self.data / name).exists():
            return self.data / name
        if name in datasets.SIMULATIONS:
            path = self.size(SIMULATED, tiny=self.data) / name
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                datasets.SIMULATIONS[name](path, self.tiny)
            return path
        if not self.tiny:
            raise MissingRequirementError(f"--data with a folder that holds {name}")
        self.data.mkdir(parents=True, exist_ok=True)
        datasets.STAND_INS[name](self.data / name)
        return self.data / name
