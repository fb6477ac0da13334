"""What the planner returns."""

from typing import NamedTuple

from coarsefine.planning.fingerprint import Candidate
from coarsefine.plans import Stage


class Decision(NamedTuple):
    stages: list[Stage]
    """Their levels have not been tried yet."""
    grid: Candidate
    """The finest on which the model is to run."""
    why: str
    """Why that grid was chosen, to end a sentence."""
    reasons: list[str]
    """For the other choices."""
