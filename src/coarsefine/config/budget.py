"""How much training there is to do."""

from dataclasses import dataclass

from coarsefine.errors import CoarsefineError

UNITS = ("epochs", "steps", "seconds")


@dataclass(frozen=True)
class Budget:
    unit: str
    """One of `UNITS`."""
    amount: float

    @classmethod
    def of(cls, epochs: float | None, steps: int | None, seconds: float | None) -> "Budget":
        """Return the one budget that is given."""
        amounts = zip(UNITS, (epochs, steps, seconds), strict=True)
        given = [cls(unit, amount) for unit, amount in amounts if amount is not None]
        if len(given) != 1:
            found = " and ".join(budget.unit for budget in given) or "none"
            raise CoarsefineError(
                f"Give exactly one budget: epochs, steps or seconds. Got {found}."
            )
        return given[0]

    @property
    def timed(self) -> bool:
        return self.unit == "seconds"

    def steps(self, epoch_size: int, batch_size: int) -> int | None:
        """Return the number of steps at one batch size, or None under a budget of seconds."""
        if self.unit == "epochs":
            return int(-(-self.amount * epoch_size // batch_size))  # Rounded up.
        return None if self.timed else int(self.amount)
