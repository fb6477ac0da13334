"""The executor that runs every step in this process."""

from collections.abc import Sequence

from torch import Tensor

from coarsefine.executors.base import Executor
from coarsefine.executors.replica import Replica, Term


class SingleDevice(Executor):
    def __init__(self, replica: Replica) -> None:
        self.replica = replica

    def step(self, terms: Sequence[Term]) -> Tensor:
        return self.replica.updater.step(lambda: self.replica.gradient(terms))
