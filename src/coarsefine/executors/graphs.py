"""CUDA graphs: a pass's kernels are recorded once, and then launched together.

A small level does so little work that launching its kernels one by one takes most of a step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from coarsefine.errors import describe
from coarsefine.executors.fast_path import DeviceLostError, FastPath
from coarsefine.executors.replica import Replica, Term
from coarsefine.optim.updater import needs_closure
from coarsefine.plans import Stage
from coarsefine.runtime.devices import forbidding_waits, has_graphs
from coarsefine.runtime.seeds import generator_states, generators_preserved
from coarsefine.runtime.torch_compat import has_hooks, own_tensors, tensors_in
from coarsefine.surgery.extra_state import extra_states
from coarsefine.surgery.messages import shared_norms
from coarsefine.tasks.problem import Problem

T = TypeVar("T")
PLAIN = (int, float, str)
WARM_UPS, MAX_RECORDINGS = 3, 50
GRAPHED_STEPS, GRAPHED_SECONDS = 100, 0.5
"""A shorter stage would not repay the twenty passes that recording and checking a graph take."""


def wants_graphs(replica: Replica, problem: Problem, stage: Stage) -> bool:
    """Return whether a stage's steps allow graphs, and are enough to repay them."""
    budget = problem.config.budget
    if replica.is_pipelined or not has_graphs(replica.device):
        return False
    if needs_closure(replica.optimizer) or replica.updater.scales_loss:
        return False
    if replica.tuning.graphs is not None:
        return replica.tuning.graphs
    steps = budget.steps(problem.train.epoch_size, stage.batch_size)
    if steps is None:
        return stage.share * budget.amount >= GRAPHED_SECONDS
    return stage.share * steps >= GRAPHED_STEPS


def may_record_passes(replica: Replica, stage: Stage, ranks: int) -> bool:
    """Return whether a stage's gradient is one pass that a rank can record by itself."""
    if stage.coarser or stage.refines or (ranks > 1 and shared_norms(replica.model)):
        return False
    # Nothing could tell whether a plain function depends on more than its arguments.
    objective = replica.objective
    is_known = objective.takes_logits or isinstance(objective.users_loss, nn.Module | None)
    return is_known or bool(replica.tuning.graphs)


@contextmanager
def on_side_stream(device: torch.device, stream: Any) -> Iterator[None]:
    """Work on `stream`, in order with the current one. It is left even if a capture fails."""
    module = torch.get_device_module(device)
    stream.wait_stream(module.current_stream())
    try:
        with module.stream(stream):
            yield
    finally:
        module.current_stream().wait_stream(stream)


def captured(work: Callable[[], T], device: torch.device, stream: Any) -> tuple[Any, T]:
    """Return a graph of `work`, and its result, which has values only after a replay."""
    module = torch.get_device_module(device)
    graph = module.CUDAGraph()
    try:
        with module.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, work()
    except Exception as error:
        try:  # A failed capture can leave the device's generator unusable.
            torch.rand(1, device=device)
        except RuntimeError:
            raise DeviceLostError(
                f"Recording a CUDA graph failed with {describe(error)}, and the device has not "
                "recovered. In a new process, set Tuning(graphs=False) or --no-graphs."
            ) from error
        raise


def recorded(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Return a function that replays `work`, or else `work` itself. It is done once first."""
    stream = torch.get_device_module(device).Stream()
    with _unless_recording_fails(), on_side_stream(device, stream):
        work()
        work = captured(work, device, stream)[0].replay
    return work


@contextmanager
def replaying(replica: Replica, term: Term) -> Iterator[bool]:
    """Let the replica replay passes like `term`, unchecked, for timing. Yield whether it does."""
    with _unless_recording_fails():
        replica.graphed = GraphedGradient(replica, term)
    try:
        yield replica.graphed is not None
    finally:
        replica.graphed = None


@contextmanager
def _unless_recording_fails() -> Iterator[None]:
    """Go on without the graph. Training will fail to record it too, and say why."""
    try:
        yield
    except DeviceLostError:
        raise
    except Exception:
        return


class GraphedGradient:
    """Stands in for `Replica.eager_gradient` on batches of one shape."""

    def __init__(self, replica: Replica, term: Term) -> None:
        self._replica, self._stream = replica, torch.get_device_module(replica.device).Stream()
        self._term = term._replace(batch=replica.in_memory_format(term.batch).clone())
        self._recordings_left = MAX_RECORDINGS
        self._record()

    def __call__(self, terms: Sequence[Term]) -> Tensor:
        replica, static = self._replica, self._term.batch.tensors
        fits = len(terms) == 1 and _signature(terms[0].batch.tensors) == _signature(static)
        if not (fits and self._is_up_to_date()):
            return replica.eager_gradient(terms)
        for place, values in zip(static, terms[0].batch.tensors, strict=True):
            place.copy_(values)
        self._graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        replica.logged = self._logged
        return self._loss.clone()

    def _is_up_to_date(self) -> bool:
        """Record again if a callback, an evaluation or a new precision has changed the pass."""
        if self._recordings_left and _setting(self._replica) != self._recorded_in:
            try:
                with generators_preserved():
                    self._record()
            except DeviceLostError:
                raise
            except Exception:
                self._recordings_left = 0
        return self._recordings_left > 0

    def _record(self) -> None:
        replica = self._replica
        self._recordings_left -= 1
        # Destroying a graph frees its stream's cuBLAS workspace, so that must precede the next.
        self._graph: Any = None
        with on_side_stream(replica.device, self._stream):
            self._warm_up()
            self._graph, self._loss = captured(self._pass, replica.device, self._stream)
        parameters = *replica.model.parameters(), *replica.objective.parameters
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]
        self._logged = replica.logged
        self._recorded_in = _setting(replica)
        # While these are held, no other tensor can get their addresses.
        self._held = [tensor.data for tensor in own_tensors(_modules(replica))]

    def _warm_up(self) -> None:
        """Let cuDNN choose its kernels, and raise if the pass does what a graph cannot repeat."""
        replica = self._replica
        if any(has_hooks(one) for one in replica.model.modules()):
            raise ValueError("the model has hooks, which a graph would not call")
        with replica.trial_step():
            for _ in range(WARM_UPS):
                self._pass()
            before = _python_state(replica)
            with forbidding_waits(replica.device):
                self._pass()
            if _python_state(replica) != before or extra_states(replica.model):
                raise ValueError("a pass changes Python's state, or draws from its generators")

    def _pass(self) -> Tensor:
        """Compute on a copy of the recorded term, since a model may change its inputs in place."""
        return self._replica.eager_gradient([self._term._replace(batch=self._term.batch.clone())])


class CudaGraph(FastPath):
    """Replays a recording of passes like `term`."""

    name = "A CUDA graph"
    min_speedup = 1 / 0.9

    def __init__(self, replica: Replica, term: Term) -> None:
        super().__init__(replica, term.level)
        self._term = term

    def prepare(self) -> bool:
        self._graph = GraphedGradient(self.replica, self._term)
        # Compare on other values than it was recorded with, which it must not have captured.
        batch = self._term.batch.map(lambda tensor: tensor.roll(1, 0))
        return self.matches_eager(self._term._replace(batch=batch.with_inputs(0.5 * batch.inputs)))

    def switch(self, on: bool) -> None:
        self.replica.graphed = self._graph if on else None


def _signature(batch: Sequence[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype) for tensor in batch]


def _setting(replica: Replica) -> list[Any]:
    """Return what a recorded pass depends on, beside the values in its tensors."""
    # This runs in every step, where it can take as long as the whole replay.
    modules = _modules(replica)
    held = [(x.data_ptr(), x.requires_grad) for x in own_tensors(modules)]
    plain = [value for value in _attributes(modules) if isinstance(value, PLAIN)]
    return [held, plain, replica.precision.title]


def _python_state(replica: Replica) -> list[Any]:
    """Return what a pass must leave as it is, if a graph is to take its place."""
    values = _attributes(_modules(replica))
    lengths = [len(value) for value in values if isinstance(value, list | dict | set)]
    held = [id(tensor) for tensor in tensors_in([v for v in values if not isinstance(v, dict)])]
    return [_setting(replica), generator_states(), lengths, held]


def _modules(replica: Replica) -> list[nn.Module]:
    modules = list(replica.model.modules())
    if isinstance(loss := replica.objective.users_loss, nn.Module):
        modules += loss.modules()
    return modules


def _attributes(modules: list[nn.Module]) -> list[Any]:
    return [value for module in modules for value in vars(module).values()]
