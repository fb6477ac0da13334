"""Finds the layers of a model that can be frozen, and checks that the rest learn."""

from itertools import takewhile

from coarsefine.data.batch import Batch
from coarsefine.executors.replica import Replica, Term
from coarsefine.grids.level import Level
from coarsefine.surgery.weights import has_learned, looks_random
from coarsefine.tasks.problem import Problem

EARLY_WEIGHTS = 0.1
"""The share of the kernels' weights that is frozen. In a ResNet it does about half of the work."""

Names = tuple[str, ...]


class Freezing:
    def __init__(self, replica: Replica, problem: Problem, batch: Batch, batch_size: int) -> None:
        """`batch` has a few stored samples for trial steps, and `batch_size` is the run's."""
        self._replica, self._problem = replica, problem
        self._batch, self._batch_size = batch, batch_size

    def last_and_later_layers(self, level: Level) -> tuple[Names, Names] | None:
        """Return the parameters of the last layers, and those of all but the early layers.

        The last layers are the very last, and any new ones before it, such as a random decoder.

        Return None if the user has frozen some, if the first layer is new, or if freezing would
        cost other parameters their gradient, as it does inside a reentrant checkpoint.
        """
        named = dict(self._replica.model.named_parameters())
        early = self._early_parameters()
        first_kernel = next((named[name] for name in early if named[name].ndim > 1), None)
        if first_kernel is None or looks_random(first_kernel):
            return None
        learning = self._with_gradient(level, only=None)
        used = [name for name in self._replica.head.order if name in learning]
        if not used:
            return None
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name in used))
        model = self._replica.model
        new = takewhile(lambda name: not has_learned(model.get_submodule(name)), layers[-2::-1])
        if len(top := {layers[-1], *new}) == len(layers):  # No single layer shows its training.
            top = {layers[-1]}
        last = tuple(name for name in named if name.rpartition(".")[0] in top)
        later = tuple(name for name in named if name not in early or name in last)
        for only in (last, later):
            if self._with_gradient(level, only) != learning.intersection(only):
                return None
        return last, later

    def _early_parameters(self) -> list[str]:
        """Return the parameters that may be frozen: none, if the user has frozen some already."""
        named, order = dict(self._replica.model.named_parameters()), self._replica.head.order
        if not all(parameter.requires_grad for parameter in named.values()):
            return []
        sizes = {name: named[name].numel() for name in order if order[name] and name in named}
        allowed, early = EARLY_WEIGHTS * sum(sizes.values()), []
        for name, size in sizes.items():
            allowed -= size
            if allowed >= 0:
                early.append(name)
        return early

    def _with_gradient(self, level: Level, only: Names | None) -> set[str]:
        """Return the parameters that get a gradient from a step that trains `only` some."""
        replica, model, ranks = self._replica, self._replica.model, self._problem.group.size
        term = Term(self._problem.prepare_at(self._batch, level, training=True), level)
        replica.set_step(self._batch_size, ranks, only)
        try:
            with replica.trial_step(level):
                replica.gradient([term])
                return {name for name, p in model.named_parameters() if p.grad is not None}
        except RuntimeError:  # Autograd refuses to skip parts of some graphs.
            return set()
        finally:
            replica.set_step(self._batch_size, ranks)
