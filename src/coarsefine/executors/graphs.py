"""CUDA graphs: a pass's kernels are recorded once, and then launched together.

A small level does so little work that launching its kernels one by one takes most of a step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.errors import describe, format_shape
from coarsefine.executors.compiling import gives_same_gradient
from coarsefine.executors.replica import Replica, Term
from coarsefine.runtime.seeds import generator_states, generators_preserved
from coarsefine.surgery.extra_state import extra_states
from coarsefine.surgery.state import state_preserved, tensors

LEAST_GAIN, WARM_UPS = 0.1, 3


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


class GraphedGradient:
    """Stands in for `Replica.eager_gradient` on batches of one shape."""

    def __init__(self, replica: Replica, term: Term) -> None:
        self._replica, self._module = replica, torch.get_device_module(replica.device)
        self._term = term._replace(batch=replica.laid_out(term.batch).clone())
        self._warm_up()
        self._capture()

    def __call__(self, terms: Sequence[Term]) -> Tensor:
        replica, static = self._replica, self._term.batch.tensors
        if len(terms) > 1 or _forms(terms[0].batch.tensors) != _forms(static):
            return replica.eager_gradient(terms)
        if self._setting() != self._captured_in:  # As after an evaluation of a resized head.
            self._capture()
        for place, values in zip(static, terms[0].batch.tensors, strict=True):
            place.copy_(values)
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._loss.clone()

    def _warm_up(self) -> None:
        """Let cuDNN choose its kernels, and raise if the pass does what a graph cannot repeat."""
        replica, module = self._replica, self._module
        with state_preserved(replica.model):
            for _ in range(WARM_UPS):
                replica.eager_gradient([self._copy()])
            before, mode = _python_state(replica), module.get_sync_debug_mode()
            module.set_sync_debug_mode("error")
            try:
                replica.eager_gradient([self._copy()])
            finally:
                module.set_sync_debug_mode(mode)
            if _python_state(replica) != before or extra_states(replica.model):
                raise ValueError("a pass changes Python's state, or draws from its generators")

    def _capture(self) -> None:
        replica = self._replica
        replica.optimizer.zero_grad()
        self._graph = self._module.CUDAGraph()
        with self._module.graph(self._graph, capture_error_mode="thread_local"):
            self._loss = replica.eager_gradient([self._copy()])
        self._gradients = [(parameter, parameter.grad) for parameter in replica.model.parameters()]
        self._captured_in = self._setting()
        # While these are held, no other tensor can get their addresses.
        self._held = [tensor.data for tensor in tensors(replica.model).values()]

    def _copy(self) -> Term:
        """A model may change its inputs in place."""
        return self._term._replace(batch=self._term.batch.clone())

    def _setting(self) -> list[object]:
        addresses = [tensor.data_ptr() for tensor in tensors(self._replica.model).values()]
        return [*addresses, self._replica.precision.title]


@contextmanager
def using_graph(replica: Replica, graph: GraphedGradient | None) -> Iterator[None]:
    replica.graphed = graph
    try:
        yield
    finally:
        replica.graphed = None


def try_graph(replica: Replica, term: Term, keep: bool) -> tuple[GraphedGradient | None, str]:
    """Record the pass `term`. Return it if it is right, and faster or we `keep` it, and say why."""

    def seconds(graph: GraphedGradient | None) -> float:
        with state_preserved(replica.model), using_graph(replica, graph):
            return min(replica.time_gradient([term]) for _ in range(3))

    where = f"A CUDA graph at {format_shape(term.level.shape)}"
    try:
        with generators_preserved():
            graph = GraphedGradient(replica, term)
            # On other values than it was recorded with, which it must not have kept.
            other = term._replace(batch=term.batch.with_inputs(0.5 * term.batch.inputs.flip(0)))
            if not gives_same_gradient(replica, other, using_graph(replica, graph)):
                return None, f"{where} gave other gradients. Going on without."
            before, after = seconds(None), seconds(graph)
    except Exception as error:
        return None, f"{where} failed with {describe(error)}. Going on without."
    text = f"{where} takes a step from {1000 * before:.1f} to {1000 * after:.1f} ms."
    if keep or after < (1 - LEAST_GAIN) * before:
        return graph, text
    return None, f"{text} Going on without."


def _forms(batch: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype) for tensor in batch]


def _python_state(replica: Replica) -> list[Any]:
    """Return the generators' states, and the plain values and addresses that the modules hold."""
    modules = list(replica.model.modules())
    if isinstance(loss := replica.objective.users_loss, nn.Module):
        modules += loss.modules()
    values = [value for module in modules for value in vars(module).values()]
    return [
        generator_states(),
        [value for value in values if isinstance(value, int | float | str)],
        [len(value) for value in values if isinstance(value, list | dict | set)],
        [id(value) for value in values if isinstance(value, Tensor)],
        [tensor.data_ptr() for tensor in tensors(replica.model).values()],
    ]
