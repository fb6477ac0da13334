"""`torch.compile` for the stages that repay it. Everything else in a run is eager.

Each grid needs a compilation of its own, so a model that its owner compiled would otherwise be
compiled again for every level that the probe tries, and for every evaluation.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import config

from coarsefine.errors import describe, format_shape
from coarsefine.executors.replica import SingleDevice
from coarsefine.plan import Plan, Stage
from coarsefine.planning.probe import Probe
from coarsefine.planning.step_timer import step_term
from coarsefine.surgery.state import state_preserved
from coarsefine.tasks.problem import Problem

FIXED_SECONDS, LAYER_SECONDS = 20.0, 0.5
"""About what a first compilation takes, and what each layer with weights adds."""
REPAID = 12
"""A stage must last this many compilations, since a compiled step may save only a tenth."""
LEAST_GAIN = 0.03
MOST_GRAPHS = 64

Forward = Callable[[Tensor], Any]


def eager() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager")


def with_compiled_stages(plan: Plan, probe: Probe, model: nn.Module, asked: bool | None) -> Plan:
    layers = sum(bool(list(module.parameters(recurse=False))) for module in model.modules())
    least = REPAID * (FIXED_SECONDS + LAYER_SECONDS * layers)

    def repays(stage: Stage) -> bool:
        if stage.coarser or stage.split or asked is False:
            return False
        if asked:
            return True
        if probe.budget.timed:
            return stage.share * probe.budget.amount >= least
        steps = probe.budget.steps(probe.epoch_size, stage.batch_size) or 0
        if probe.is_short(stage.level):
            return False
        passes = 1 if stage.level.window else probe.passes
        return stage.share * steps * probe.timer.step_seconds(stage.level) * passes >= least

    plan = tuple(replace(stage, compiled=repays(stage)) for stage in plan)
    if asked is None and (
        chosen := [format_shape(stage.level.shape) for stage in plan if stage.compiled]
    ):
        probe.reasons.append(
            f"Compiling at {', '.join(chosen)}: a stage of over {least:.0f} s should repay that."
        )
    return plan


@contextmanager
def compiled(executor: SingleDevice, fast: Forward | None) -> Iterator[None]:
    """Training passes go through `fast`. The model itself is not changed."""
    executor.compiled = fast
    try:
        yield
    finally:
        executor.compiled = None


def _compile(model: nn.Module) -> Forward:
    """For the shape of its first batch. A loader's short one is not worth another compilation."""
    theirs = hasattr(model, "_orig_mod") or model._compiled_call_impl is not None
    fast = model if theirs else torch.compile(model, dynamic=False)
    shapes: list[torch.Size] = []

    def forward(inputs: Tensor) -> Any:
        shapes[:] = shapes or [inputs.shape]
        if inputs.shape not in shapes:
            return model(inputs)
        with torch.compiler.set_stance("default"):
            return fast(inputs)

    return forward


def try_compiling(
    executor: SingleDevice, problem: Problem, stage: Stage, keep: bool
) -> tuple[Forward | None, str]:
    """The stage's compiled pass, if it works and is faster or is to be kept anyway, and why."""
    count = len(range(stage.batch_size)[executor.group.shard(stage.batch_size)])
    terms = [
        step_term(
            problem, problem.train.peek(2 if stage.level.window else count), stage.level, count
        )
    ]

    def seconds(forward: Forward | None) -> float:
        with state_preserved(executor.model), compiled(executor, forward):
            return executor.time_gradient(terms)

    where = format_shape(stage.level.shape)
    try:
        # The warnings are about torch's own code.
        with warnings.catch_warnings(action="ignore"), config.patch(recompile_limit=MOST_GRAPHS):
            compiling = seconds(fast := _compile(executor.model))
        before, after = map(
            min, zip(*((seconds(None), seconds(fast)) for _ in range(3)), strict=True)
        )
    except Exception as error:
        return None, f"Compiling at {where} failed with {describe(error)}. Going on without."
    useful = keep or executor.recipe.tuning.compile or after < (1 - LEAST_GAIN) * before
    return fast if useful else None, (
        f"Compiling at {where} took {compiling:.0f} s, and a step went from {1000 * before:.1f} to "
        f"{1000 * after:.1f} ms." + " Going on without." * (not useful)
    )
