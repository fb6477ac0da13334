"""CUDA graphs: a pass's kernels are recorded once, and then launched together.

A small level does so little work that launching its kernels one by one takes most of a step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.executors.compiling import ROUNDING, gives_same_gradient
from coarsefine.executors.replica import Replica, Term
from coarsefine.runtime.seeds import generator_states, generators_preserved
from coarsefine.runtime.torch_compat import has_hooks, tensors_in
from coarsefine.surgery.extra_state import extra_states
from coarsefine.surgery.state import state_preserved, tensors

LEAST_GAIN, WARM_UPS, MOST_RECORDINGS = 0.1, 3, 50


def has_graphs(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "CUDAGraph")


class GraphedGradient:
    """Stands in for `Replica.eager_gradient` on batches of one shape."""

    def __init__(self, replica: Replica, term: Term) -> None:
        self._replica, self._module = replica, torch.get_device_module(replica.device)
        self._term = term._replace(batch=replica.laid_out(term.batch).clone())
        self._stream, self._recordings_left = self._module.Stream(), MOST_RECORDINGS
        self._record()

    def __call__(self, terms: Sequence[Term]) -> Tensor:
        replica, static = self._replica, self._term.batch.tensors
        fits = len(terms) == 1 and _forms(terms[0].batch.tensors) == _forms(static)
        if not (fits and self._is_up_to_date()):
            return replica.eager_gradient(terms)
        for place, values in zip(static, terms[0].batch.tensors, strict=True):
            place.copy_(values)
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._loss.clone()

    def _is_up_to_date(self) -> bool:
        """Record again if a callback, an evaluation or a new precision has changed the pass."""
        if self._recordings_left and _setting(self._replica) != self._recorded_in:
            try:
                with generators_preserved():
                    self._record()
            except CoarsefineError:
                raise
            except Exception:
                self._recordings_left = 0
        return self._recordings_left > 0

    def _record(self) -> None:
        """Warm up and capture on one side stream, which is left even if the capture fails."""
        replica, module = self._replica, self._module
        self._recordings_left -= 1
        self._stream.wait_stream(module.current_stream())
        try:
            with module.stream(self._stream):
                self._warm_up()
                self._capture()
        finally:
            module.current_stream().wait_stream(self._stream)
        self._gradients = [(parameter, parameter.grad) for parameter in replica.model.parameters()]
        self._recorded_in = _setting(replica)
        # While these are held, no other tensor can get their addresses.
        self._held = [tensor.data for tensor in tensors(replica.model).values()]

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
            if any(has_hooks(one) for one in replica.model.modules()):
                raise ValueError("the model has hooks, which a graph would not call")

    def _capture(self) -> None:
        self._graph = self._module.CUDAGraph()
        options = {"stream": self._stream, "capture_error_mode": "thread_local"}
        try:
            with self._module.graph(self._graph, **options):
                self._loss = self._replica.eager_gradient([self._copy()])
        except Exception as error:
            try:  # A failed capture can leave the device's generator unusable.
                torch.rand(1, device=self._replica.device)
            except RuntimeError:
                raise CoarsefineError(
                    f"Recording a CUDA graph failed with {describe(error)}, and the device has not "
                    "recovered. In a new process, set Tuning(graphs=False) or --no-graphs."
                ) from error
            raise

    def _copy(self) -> Term:
        """A model may change its inputs in place."""
        return self._term._replace(batch=self._term.batch.clone())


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
            batch = term.batch.map(lambda tensor: tensor.roll(1, 0))
            other = term._replace(batch=batch.with_inputs(0.5 * batch.inputs))
            if not gives_same_gradient(replica, other, using_graph(replica, graph), ROUNDING):
                return None, f"{where} gave other gradients. Going on without."
            before, after = seconds(None), seconds(graph)
    except CoarsefineError:
        raise
    except Exception as error:
        return None, f"{where} failed with {describe(error)}. Going on without."
    text = f"{where} takes a step from {1000 * before:.1f} to {1000 * after:.1f} ms."
    if keep or after < (1 - LEAST_GAIN) * before:
        return graph, text
    return None, f"{text} Going on without."


def _forms(batch: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype) for tensor in batch]


def _setting(replica: Replica) -> list[Any]:
    """Return what a recorded pass depends on, beside the values in its tensors."""
    held = [(x.data_ptr(), x.requires_grad) for x in tensors(replica.model).values()]
    plain = [value for value in _attributes(replica) if isinstance(value, int | float | str)]
    return [held, plain, replica.precision.title]


def _python_state(replica: Replica) -> list[Any]:
    """Return what a pass must leave as it is, if a graph is to take its place."""
    values = _attributes(replica)
    lengths = [len(value) for value in values if isinstance(value, list | dict | set)]
    kept = [id(tensor) for tensor in tensors_in([v for v in values if not isinstance(v, dict)])]
    return [_setting(replica), generator_states(), lengths, kept]


def _attributes(replica: Replica) -> list[Any]:
    modules = list(replica.model.modules())
    if isinstance(loss := replica.objective.users_loss, nn.Module):
        modules += loss.modules()
    return [value for module in modules for value in vars(module).values()]
