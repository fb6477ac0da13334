"""A plan's levels and handovers, for a model that someone else's loop trains."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coarsefine import methods
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.config.tuning import Tuning
from coarsefine.data.batch import Batch
from coarsefine.errors import CoarsefineError, check_choice, warn
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Grid, Level
from coarsefine.planning.batch_size import choose_batch_sizes
from coarsefine.planning.planner import Planner
from coarsefine.planning.pretraining import decide_pretrained
from coarsefine.plans import Method
from coarsefine.runtime.devices import device_and_dtype
from coarsefine.runtime.seeds import generators_preserved
from coarsefine.runtime.torch_compat import tensors_in, with_child
from coarsefine.surgery.modes import modes_preserved
from coarsefine.surgery.norms import recalibrate, tracking_norms
from coarsefine.surgery.state import set_data, tensors
from coarsefine.tasks.kinds import KINDS
from coarsefine.tasks.label_values import VOID
from coarsefine.tasks.multi_label import MULTI_LABEL
from coarsefine.tasks.outputs import main_output
from coarsefine.training.preparation import TrainingData, is_structured, prepared
from coarsefine.training.reviews import FIRST_REVIEW, LEAST_STEPS, Review
from coarsefine.training.stages import StageController, TimedPlan

SUPPORTED = {name: methods.METHODS[name] for name in ("progressive", "auto", "windows", "plain")}
SETTLING_STEPS = 50
"""After this many steps at full resolution, the loop's own running statistics are right."""


def supported_method(method: Any) -> Method:
    """Return the method, if it needs nothing of a loop but to take batches at its levels."""
    chosen = methods.resolve(method)
    if type(chosen) not in SUPPORTED.values():
        raise CoarsefineError(
            f"The method {methods.settings(chosen)['name']} needs the loop of coarsefine.fit. "
            f"In another loop use one of {', '.join(SUPPORTED)}."
        )
    return chosen


def _stand_in_loss(output: Any, targets: Any) -> Tensor:
    """Give the probe a backward pass. Like a real loss, it leaves out unlabelled cells."""
    return torch.where((main_output(targets) != VOID).any(), main_output(output).float().mean(), 0)


def _stand_in_step(model: nn.Module, batch: Any) -> Tensor:
    """The same for lists of targets. A detector wants them in train mode, and gives its losses."""
    inputs, targets = batch
    try:
        output = model(inputs, targets)
    except TypeError:
        output = model(inputs)
    return sum((x.float().sum() for x in tensors_in(output)), torch.zeros(()))


def copy_in(average: nn.Module, model: nn.Module) -> nn.Module | None:
    """Return the part of `average` that is a copy of `model`, as `AveragedModel.module` is.

    If it copies the one child that is trained, return the model with that in the child's place.
    """

    def copy_of(original: nn.Module) -> nn.Module | None:
        alike = (one for one in average.modules() if type(one) is type(original))
        return next((one for one in alike if list(tensors(one)) == list(tensors(original))), None)

    children = [
        (n, one) for n, one in model.named_children() if one is not average and tensors(one)
    ]
    if (
        len(children) == 1
        and (child := copy_of(children[0][1])) is not None
        and copy_of(model) is None
    ):
        return with_child(model, children[0][0], child)
    return copy_of(model)


class CoarseHead(NamedTuple):
    """The head as it was before it was given its full size, to go on from."""

    grid: Grid
    values: dict[str, Tensor]
    optimizer_states: list[tuple[Optimizer, Tensor, dict[str, Any]]]
    prolonged: dict[str, Tensor]
    """The full-size weights made from it, which show whether the loop has loaded others since."""


class ExternalLoop:
    """Call `begin_step` and `computing` at each step, and `restore_full_size` before other uses."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        data: Any,
        method: Method,
        steps: int,
        preprocess: Callable[[Tensor], Tensor] | None,
        recipe: Recipe,
        averages: Sequence[nn.Module] = (),
        cache: bool = True,
    ) -> None:
        """Make the plan. Its budget of `steps` makes it the same on every rank.

        With a loss in `recipe` the coarse stages of `auto` are reviewed. `averages` are copies of
        the model that the loop updates from it, whose heads are therefore resized with its own.
        """
        if recipe.task is not None:
            check_choice("task", recipe.task, [*KINDS, MULTI_LABEL])
        self._model, self._optimizers = model, optimizers
        self._preprocess = preprocess or (lambda inputs: inputs)
        tuning = Tuning(
            layout="channels-first",
            keep_memory=False,
            cache=cache,
            data_parallel=False,
            mixed_precision=False,
            resident=False,
            graphs=False,
        )
        device = device_and_dtype(model)[0]
        config = TrainConfig.of(recipe, steps=steps, device=device, tuning=tuning)
        has_loss = (recipe.loss or recipe.step) is not None
        if not has_loss and is_structured(data, recipe):
            config = replace(config, step=_stand_in_step, keys=None)
        elif not has_loss:
            config = replace(config, loss=_stand_in_loss)
        config = replace(config, metrics={})  # The loop does its own scoring.
        with prepared(model, TrainingData(data, marks_padding=False), config) as given:
            problem, _ = decide_pretrained(model, given)
            sizes = choose_batch_sizes(problem, methods.counts_windows(method, problem))
            self._replica = Replica(model, config, problem.objective, problem.example())
            try:
                planner = Planner(self._replica, problem, sizes)
                planner.probe.can_review &= has_loss and preprocess is None
                planner.probe.may_time = False
                plan = planner.plan(method)
            finally:
                self._replica.release()
            self._modules = list(model.modules())
            self._planned_modes = self._loop_modes = self._modes()
        self.problem, self._head = problem, self._replica.head
        self._controller = StageController(TimedPlan(plan), config.budget, problem.train.epoch_size)
        self._averages = []
        for average in averages:
            if (copy := copy_in(average, model)) is None:
                raise CoarsefineError(
                    "average must be a copy of the model, or hold one as AveragedModel does."
                )
            self._averages.append(self._head.of_copy(copy))
        self._review: Review | None = Review(self._replica, problem, sizes.whole)
        self._has_moved_on = False
        self._inspect_next_step, self._can_calibrate, self._full_steps = True, True, 0
        self._coarse_head: CoarseHead | None = None
        for warning in planner.probe.warnings:
            warn(warning)

    def leave_out_reviews(self) -> None:
        self._review = None

    def refuse_resizing(self) -> None:
        if names := self._head.resized:
            raise CoarsefineError(
                f"The shape of {names[0]} depends on the grid, and DistributedDataParallel fixes "
                "all shapes. Pool before the flatten, or use coarsefine.fit with no wrapper."
            )

    def begin_step(self, step: int) -> Level:
        """Size the model and the optimizers' state for a step, and return its level."""
        level = self._level_at(step)
        self._full_steps = self._full_steps + 1 if level.shape == self._head.full else 0
        if self._coarse_head is not None or level.shape != self._head.grid:
            with self._in_modes(self._planned_modes):
                self._restore_coarse_head()
                self._head.resize(level.shape, *self._optimizers)
        for head in self._averages:
            head.resize(level.shape)
        return level

    def move_to_last_level(self) -> None:
        """Leave out the rest of the coarse stages."""
        self._has_moved_on = True

    def steps_left_coarse(self, step: int) -> int:
        """Return how many steps from `step` on the plan has before its last level."""
        plan, ends = self._controller.plan, self._controller.position.ends
        coarse = [
            end for stage, end in zip(plan, ends, strict=True) if stage.level != plan[-1].level
        ]
        if self._has_moved_on or not coarse:
            return 0
        return max(0, math.ceil(coarse[-1] * self.problem.config.budget.amount - 0.5) - step)

    def _level_at(self, step: int) -> Level:
        """Return a step's level, after the review of the first stage if that is due."""
        plan, stage = self._controller.plan, self._controller.stage_at(step)
        is_due = step >= max(LEAST_STEPS, FIRST_REVIEW * self.problem.config.budget.amount)
        if self._review is not None and stage.reviewed and is_due:
            later = plan.intended[plan.index(stage) + 1 :]
            with generators_preserved(), self._in_modes(self._planned_modes):
                found = self._review.of(stage.level, [one.level for one in later], 0)
            self._review, self._has_moved_on = None, found["to_full"]
            if found["to_full"]:
                warn(found["text"])
        return (plan[-1] if self._has_moved_on else stage).level

    @contextmanager
    def computing(self, level: Level, inputs: Tensor) -> Iterator[None]:
        """Surround the loop's own forward and backward passes on `inputs`."""
        with ExitStack() as stack:
            if self._inspect_next_step:
                with torch.no_grad(), generators_preserved():
                    std, mean = torch.std_mean(self._preprocess(inputs.clone()).float())
                hook = self._model.register_forward_pre_hook(
                    lambda _, arguments: self._inspect(arguments, std, mean)
                )
                stack.callback(hook.remove)
            stack.enter_context(self._replica.computing_at(level))
            yield

    def restore_full_size(self, batches: Iterable[Batch]) -> None:
        """Give the model its full size, and the running statistics of full-size `batches`."""
        self._inspect_next_step = True
        if self._head.grid != self._head.full:
            with self._in_modes(self._planned_modes):
                self._coarse_head = self._prolong_head()
        for head in self._averages:
            head.resize(head.full)
        if self._can_calibrate and self._full_steps < SETTLING_STEPS:
            given: Iterable[Batch] = (b.with_inputs(self._preprocess(b.inputs)) for b in batches)
            given = list(given) if self._averages else given
            forward = self.problem.objective.forward
            with self._in_modes(self._loop_modes):
                recalibrate(self._model, partial(forward, self._model), given)
            for average in (head.model for head in self._averages):
                with modes_preserved(average):
                    modes = dict(
                        zip(dict(self._model.named_modules()), self._loop_modes, strict=True)
                    )
                    for name, module in average.named_modules():
                        module.training = modes.get(name, module.training)
                    recalibrate(average, partial(forward, average), given)

    def _inspect(self, arguments: tuple[Any, ...], std: Tensor, mean: Tensor) -> None:
        """At an epoch's first step, note which layers are frozen and what the model is given."""
        if not (self._inspect_next_step and torch.is_grad_enabled()):
            return
        self._inspect_next_step, self._loop_modes = False, self._modes()
        dims = len(self._head.full)
        has_inputs = bool(arguments) and getattr(arguments[0], "ndim", 0) == dims + 2
        has_inputs = has_inputs and self.problem.train.entries[0].key in (None, 0)
        if self._can_calibrate and has_inputs and tracking_norms(self._model):
            given_std, given_mean = torch.std_mean(arguments[0].detach().float())
            if not (std / 2 <= given_std <= 2 * std and abs(given_mean - mean) <= std):
                # Only the loop's own steps can then give statistics that suit full resolution.
                self._can_calibrate = False
                self.move_to_last_level()
                warn(
                    "The loop rescales the inputs before the model, so batch norm cannot be "
                    "calibrated for full resolution, and the coarse levels are left out. To keep "
                    "them, pass that function as preprocess."
                )

    def _prolong_head(self) -> CoarseHead:
        """Give the head its full size, and return what it was."""
        grid, named = self._head.grid, tensors(self._model)
        resized = {name: named[name] for name in self._head.resized}
        values = {name: tensor.data for name, tensor in resized.items()}
        states = [
            (optimizer, tensor, dict(optimizer.state[tensor]))
            for optimizer in self._optimizers
            for tensor in resized.values()
            if tensor in optimizer.state
        ]
        self._head.resize(self._head.full, *self._optimizers)
        prolonged = {name: x.detach().clone() for name, x in resized.items() if x.requires_grad}
        return CoarseHead(grid, values, states, prolonged)

    def _restore_coarse_head(self) -> None:
        """Take up the head that was put aside, as restricting the prolonged one would blur it."""
        head, self._coarse_head, named = self._coarse_head, None, tensors(self._model)
        if head is None or not all(torch.equal(named[n], x) for n, x in head.prolonged.items()):
            return
        self._head.resize(head.grid)
        for name, values in head.values.items():
            set_data(named[name], values)
        for optimizer, tensor, state in head.optimizer_states:
            optimizer.state[tensor] = state

    def _modes(self) -> list[bool]:
        """Return whether each module is in train mode."""
        return [module.training for module in self._modules]

    @contextmanager
    def _in_modes(self, modes: Sequence[bool]) -> Iterator[None]:
        before = self._modes()
        self._set_modes(modes)
        try:
            yield
        finally:
            self._set_modes(before)

    def _set_modes(self, modes: Sequence[bool]) -> None:
        for module, mode in zip(self._modules, modes, strict=True):
            module.training = mode
