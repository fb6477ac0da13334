"""This process's copy of the model and its optimizer. Every executor computes with one."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError
from coarsefine.executors.precision import Precision
from coarsefine.grids.level import Grid, Level
from coarsefine.grids.spacing import at_level
from coarsefine.optim.muon import is_matrix
from coarsefine.optim.optimizers import info_of, make_optimizer, twin_of
from coarsefine.optim.updater import Updater, needs_closure
from coarsefine.runtime.clock import Stopwatch, seconds_of
from coarsefine.runtime.devices import without_tf32
from coarsefine.runtime.seeds import derive_seed, generators_preserved, reseed
from coarsefine.surgery.head import Forward, Head
from coarsefine.surgery.memory_format import set_memory_format, to_memory_format
from coarsefine.surgery.state import State, state_preserved
from coarsefine.surgery.state_dicts import load_state, state_of
from coarsefine.tasks.objective import Objective
from coarsefine.tasks.problem import rejection

Surround = Callable[[], AbstractContextManager[None]]
Work = Callable[[], object]
FORWARD_SHARE = 0.4
"""About what a forward pass costs, as a share of a step."""
UPDATE_COPIES = 4
"""Updating a weight takes about as long as this many copies of it."""


class Term(NamedTuple):
    """One forward and backward pass. A step follows the gradient of the weighted sum of losses."""

    batch: Batch
    level: Level
    weight: float | Tensor = 1.0
    seed: int | None = None
    """For dropout, where passes are to share their masks."""
    rows: Array | None = None
    """The samples' numbers, where something is stored for each."""


class ExecutionSettings(NamedTuple):
    """How a step is computed. One rank finds the fastest way by timing, and the others adopt it."""

    channels_last: bool
    bfloat16: bool
    tf32: bool
    pass_cells: int | None
    float16: bool
    float32_grids: tuple[Grid, ...]


class Replica:
    """Runs the model at any level, in the chosen memory format and precision.

    Call `release` when done.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        objective: Objective,
        example: Batch,
        is_pipelined: bool = False,
        outside: Sequence[Tensor] = (),
    ) -> None:
        """`example` has inputs at full resolution, on the model's device and in its dtype.

        The tensors `outside` the model are stored with it, and learn if the objective names them.
        """
        self.outside = list(outside)
        self._learning_outside = objective.parameters if outside else []
        self.logged: dict[str, Tensor] = {}
        """What the last gradient's passes gave beside the loss."""
        self.model, self.objective, self.tuning = model, objective, recipe.tuning_or_default
        self.device = example.inputs.device
        self.optimizer = make_optimizer(
            model, recipe, objective.spec.is_restoration, self._learning_outside
        )
        self.set_channels_last(False)
        try:
            with Stopwatch() as surveying, objective.state_preserved():
                self.head = Head(model, example.map_inputs(Tensor.contiguous), objective.forward)
        except Exception as error:
            raise rejection(example, error) from error
        self.sample_seconds = surveying.seconds / len(example) / FORWARD_SHARE
        """Roughly what a sample adds to a step. For a small model it is far too high."""
        allowed = (
            self.tuning.mixed_precision is not False
            and example.inputs.dtype == torch.float32
            and not needs_closure(self.optimizer)
        )
        # float16 needs one scale for all gradients, which pipeline stages cannot agree on.
        self.precision = Precision(self.device, allowed, allow_float16=not is_pipelined)
        self.float32_grids: set[Grid] = set()
        """The grids on which a kernel is wrong under autocast, which therefore train in float32."""
        self.is_pipelined = is_pipelined
        self.pass_cells: int | None = None
        """The most cells of input that one pass has room for, if a whole batch has not."""
        self.graphed: Callable[[Sequence[Term]], Tensor] | None = None
        """What is called in place of `eager_gradient`."""
        self.updater = Updater(self.optimizer, recipe, self.precision.dtype == torch.float16)
        self.compiled: Forward | None = None
        """What training passes call in place of the objective's `forward`."""
        self._accumulate = recipe.accumulate
        self.set_step(batch_size=None)

    def set_step(
        self, batch_size: int | None, ranks: int = 1, only: Collection[str] | None = None
    ) -> None:
        """Set a step's samples on all `ranks` together, and whether it trains `only` some."""
        self._pass_size = None
        if batch_size is not None and self._accumulate > 1:
            self._pass_size = math.ceil(batch_size / (self._accumulate * ranks))
        self._trains_all = only is None
        self.trained: list[Tensor] = []
        self._frozen: list[Tensor] = []
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                (self.trained if only is None or name in only else self._frozen).append(parameter)
        self.trained += self._learning_outside

    def set_channels_last(self, channels_last: bool) -> None:
        self.channels_last = channels_last
        set_memory_format(self.model, channels_last)

    @property
    def settings(self) -> ExecutionSettings:
        bfloat16 = self.precision.dtype == torch.bfloat16
        tf32, float16 = self.precision.tf32, self.precision.dtype == torch.float16
        grids = tuple(sorted(self.float32_grids))
        return ExecutionSettings(
            self.channels_last, bfloat16, tf32, self.pass_cells, float16, grids
        )

    def autocasts_at(self, level: Level) -> bool:
        """Return whether training passes at `level` run in mixed precision."""
        if self.precision.dtype is None or level.shape in self.float32_grids:
            return False
        return not self.is_unsafe_to_autocast(level)

    def is_unsafe_to_autocast(self, level: Level) -> bool:
        """Return whether even a trial pass at `level` could crash in mixed precision."""
        return self.device.type == "cpu" and bool(self.head.unsafe_convolutions_at(level.shape))

    def in_training_precision(self, level: Level, forward: Callable[[], Any]) -> Any:
        """Return the result of `forward` in the precision in which `level` trains."""
        if self.autocasts_at(level):
            return self.precision.autocast(forward)
        with self.precision.tf32_mode():
            return forward()

    def adopt(self, settings: ExecutionSettings) -> None:
        self.set_channels_last(settings.channels_last)
        self.precision.use_bfloat16(settings.bfloat16)
        if self.precision.dtype == torch.float16 and not (settings.float16 or settings.bfloat16):
            self.precision.disable_autocast()
        self.precision.tf32 &= settings.tf32
        self.pass_cells = settings.pass_cells
        self.float32_grids.update(settings.float32_grids)

    def resize(self, grid: Grid) -> None:
        """Move the head and its optimizer state to another grid."""
        if grid != self.head.grid:
            self.updater.before_resize()
        self.head.resize(grid, self.optimizer)

    def release(self) -> None:
        """Give the model back in the shapes that the user knows."""
        self.head.resize(self.head.full)

    def in_memory_format(self, batch: Batch) -> Batch:
        """Return the batch with its inputs in the model's memory format."""
        return batch.map_inputs(lambda inputs: to_memory_format(inputs, self.channels_last))

    def forward(self, batch: Batch, level: Level | None = None, training: bool = False) -> Any:
        """Return the model's output, by default at full resolution.

        Only `training` passes are compiled or autocast, so quality is that of the model as it is.
        """
        batch, grid = self.in_memory_format(batch), None if level is None else level.shape
        level = level or Level(self.head.full)
        with at_level(self.head.full, level):
            if not training:
                with without_tf32(self.device):
                    return self.head.call(batch, grid)
            call = partial(self.head.call, batch, grid, self.compiled)
            return self.in_training_precision(level, call)

    def loss(self, output: Any, batch: Batch, level: Level, training: bool = True) -> Tensor:
        """Return the mean loss. A user-supplied one may ask for the cell size at `level`."""
        with at_level(self.head.full, level):
            return self.objective.loss(output, batch, training)

    @contextmanager
    def computing_at(self, level: Level) -> Iterator[None]:
        """Set up what `forward` does, for code that calls the model or its pieces itself."""
        head, shape = self.head, level.shape
        with at_level(head.full, level), head.flattening(shape), head.resizing(shape):
            yield

    @contextmanager
    def trial_step(self, level: Level | None = None, no_grad: bool = False) -> Iterator[None]:
        """Surround passes that must leave no trace, with the head resized to `level` if given.

        On exit, the head, buffers, extra state, train or eval modes and random generators are as
        they were, and the gradients are dropped.
        """
        with ExitStack() as stack:
            stack.enter_context(generators_preserved())
            stack.enter_context(state_preserved(self.model))
            stack.enter_context(self.objective.state_preserved())
            if level is not None:
                stack.enter_context(self.head.resized_to(level.shape))
            if no_grad:
                stack.enter_context(torch.no_grad())
            yield

    def gradient(self, terms: Sequence[Term], last_backward: Surround = nullcontext) -> Tensor:
        """Leave the gradient in the parameters, and return the loss.

        `last_backward` surrounds the backward pass that completes it, unless a graph is replayed.
        """
        return self.graphed(terms) if self.graphed else self.eager_gradient(terms, last_backward)

    def eager_gradient(
        self, terms: Sequence[Term], last_backward: Surround = nullcontext
    ) -> Tensor:
        """Do as `gradient` does, pass by pass. One of autograd's graphs lives at a time."""
        self.optimizer.zero_grad()
        losses, self.logged, passes = list[Tensor](), {}, self.passes(terms)
        for term in passes:
            if term.seed is not None:
                reseed(term.seed)
            with self._frozen_for_compiler():
                output = self.forward(term.batch, term.level, training=True)
                loss = self.loss(output, term.batch, term.level) * term.weight
                for name, value in self.objective.logged(output).items():
                    self.logged[name] = self.logged.get(name, 0) + value * term.weight
                del output
                # A checkpointed layer runs again.
                with (
                    at_level(self.head.full, term.level),
                    self.precision.tf32_mode(),
                    last_backward() if len(losses) == len(passes) - 1 else nullcontext(),
                ):
                    self.updater.backward(loss, None if self._trains_all else self.trained)
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    @contextmanager
    def _frozen_for_compiler(self) -> Iterator[None]:
        """A compiled graph computes every gradient that is required, whichever are asked for."""
        frozen = [] if self.compiled is None else self._frozen
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def time_gradient(self, terms: Sequence[Term]) -> float:
        """Return the seconds of one `gradient`. Every timing of a step comes from here."""
        return seconds_of(lambda: self.gradient(terms), self.device)

    def time_update(self, launched: Callable[[Work], Work] = lambda work: work) -> float:
        """Return about the seconds of an optimizer step, without taking one.

        `launched` turns a piece of work into what training would call, such as a graph's replay.
        """

        def copy_weights() -> None:
            for parameter in self.trained:
                parameter.detach().clone()

        seconds = UPDATE_COPIES * seconds_of(launched(copy_weights), self.device, repeats=3)
        if not info_of(self.optimizer).multiplies_matrices:
            return seconds
        shapes = [parameter.shape for parameter in self.trained if is_matrix(parameter)]
        # On a CPU one matrix of each shape stands for all. An accelerator updates them together.
        alike = [([shape], count) for shape, count in Counter(shapes).items()]
        for some, count in alike if self.device.type == "cpu" or not shapes else [(shapes, 1)]:
            matrices = [torch.ones(shape, device=self.device) for shape in some]
            for matrix in matrices:
                matrix.grad = torch.ones_like(matrix)
            twin = twin_of(self.optimizer, matrices)
            seconds += count * seconds_of(launched(twin.step), self.device, repeats=2)
        return seconds

    def weights_are_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.model.parameters())

    def state_dict(self) -> State:
        return {
            "grid": self.head.grid,
            "frozen_head": self.head.frozen,
            **self.settings._asdict(),
            "model": state_of(self.model),
            "outside": [tensor.detach() for tensor in self.outside],
            **self.updater.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.head.resize(tuple(state["grid"]))
        self.head.frozen = {name: x.to(self.device) for name, x in state["frozen_head"].items()}
        settings = ExecutionSettings(*(state[name] for name in ExecutionSettings._fields))
        self.adopt(settings._replace(bfloat16=self.tuning.mixed_precision or settings.bfloat16))
        load_state(self.model, state["model"])
        self.load_outside(state["outside"])
        self.updater.load_state_dict(state)

    def load_outside(self, values: Sequence[Tensor]) -> None:
        if [x.shape for x in values] != [x.shape for x in self.outside]:
            raise CoarsefineError(
                "The loss or the step has other parameters than it had when the run began. Resume "
                "with the same ones, or train into another folder."
            )
        for tensor, value in zip(self.outside, values, strict=True):
            tensor.data.copy_(value)

    def samples_with_room(self, wanted: int, grid: Grid) -> int:
        """Return how many of the `wanted` samples one pass on `grid` has memory for."""
        if self.pass_cells is None:
            return wanted
        return max(1, min(wanted, self.pass_cells // math.prod(grid)))

    def passes(self, terms: Sequence[Term]) -> list[Term]:
        """Return the forward and backward passes that a gradient takes."""
        return [one for term in terms for one in self._passes(term)]

    def _passes(self, term: Term) -> Iterator[Term]:
        """Split a term for accumulation, weighted so that the sum is the whole batch's mean."""
        size = self.samples_with_room(self._pass_size or len(term.batch), term.batch.grid)
        if len(term.batch) <= size:
            yield term
            return
        total = torch.as_tensor(self.objective.weight(term.batch))
        total = total.to(torch.float64 if self.device.type == "cpu" else torch.float32).masked_fill(
            total == 0, 1
        )
        parts = term.batch.split(math.ceil(len(term.batch) / size))
        for number, part in enumerate(parts):
            weight = term.weight * self.objective.weight(part) / total
            seed = None if term.seed is None else derive_seed(term.seed, number)
            yield Term(part, term.level, weight, seed)
