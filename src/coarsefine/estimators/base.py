"""What the trainer asks of an estimator."""

from typing import Any, Protocol

from coarsefine.executors.replica import Term


class Estimator(Protocol):
    """Draws the batches of one stage's steps."""

    work_units: float
    """What all ranks have computed for the last `draw` or `measure`."""

    def draw(self, step: int) -> list[Term]:
        """Return this rank's terms of the next step, which has the number `step`."""

    def measure(self, step: int) -> dict[str, Any] | None:
        """Look at the model before a step, if due, and return an `allocation` event's fields."""
        return None


class StageProgress(Protocol):
    """What an estimator sees of its stage. It is part of the checkpoint."""

    steps: int
    work_units: float
    used: float
    """The share of the whole budget."""
    memory: dict[str, Any]
    """Where the estimator keeps what it has to remember, as plain data."""
