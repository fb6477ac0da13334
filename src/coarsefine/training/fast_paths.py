"""What a stage does to make its steps faster, and gives up again: compiling, graphs, 16 bits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import nn

from coarsefine.estimators.one_level import example_term
from coarsefine.executors.compiling import try_compiling, using_compiled
from coarsefine.executors.graphs import has_graphs, try_graph, using_graph
from coarsefine.executors.replica import Term
from coarsefine.optim.updater import needs_closure
from coarsefine.plan import Stage
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.training import rounding
from coarsefine.training.stages import StageState
from coarsefine.training.state import TrainingState

CHECKED_SAMPLES = 16
GRAPHED_STEPS, GRAPHED_SECONDS = 200, 2.0
"""A shorter stage would not repay the twenty passes that recording and checking a graph take."""


class FastPaths:
    def __init__(self, state: TrainingState, emit: Callable[..., None]) -> None:
        self._problem, self._controller, self._clock = state.problem, state.controller, state.clock
        self._replica, self._emit = state.executor.replica, emit
        self._usual = state.evaluator.batch_size
        if state.controller.position.has_left_16_bits:
            self._replica.precision.give_up()

    def for_stage(self, state: StageState, group: ProcessGroup) -> AbstractContextManager[None]:
        """Compile the stage if the plan says so and it has not failed, or else try a graph."""
        replica, stage = self._replica, self._controller.plan[state.stage]
        asked = replica.tuning.compile
        if stage.compiled and state.compiled is not False and asked is not False:
            with self._clock.phase("compiling"):
                keep = bool(state.compiled or asked)
                forward, text = try_compiling(replica, self._term(stage, group), keep)
            state.compiled = forward is not None
            self._emit("decision", text=text)
            if forward is not None:
                return using_compiled(replica, forward)
        if not self._wants_graph(stage):
            return nullcontext()
        with self._clock.phase("compiling"):
            graph, text = try_graph(replica, self._term(stage, group), bool(replica.tuning.graphs))
        self._emit("decision", text=text, to_full=False)
        return using_graph(replica, graph)

    def after_step(self, state: StageState, group: ProcessGroup, term: Term) -> None:
        """Now and then, see whether rounding has begun to matter. `term` is of the last step."""
        replica, position = self._replica, self._controller.position
        # The two models of a pair would not agree, so a fusion keeps its precision until it ends.
        if state.model or replica.is_pipelined or not rounding.is_watched(replica):
            return
        step, point = (
            self._controller.steps(state),
            int(rounding.CHECKS * self._controller.progress()),
        )
        last_step, last_point = position.rounding_checked
        if point <= last_point or step < last_step + rounding.LEAST_GAP:
            return
        position.rounding_checked = step, point
        some = term.batch[: replica.samples_with_room(CHECKED_SAMPLES, term.batch.grid)]
        with self._clock.phase("probing"):
            share = group.broadcast(rounding.rounding_share(replica, some, term.level))
        if text := rounding.refine_if_needed(replica, share):
            position.has_left_16_bits = True
            self._emit("decision", text=text)

    def _term(self, stage: Stage, group: ProcessGroup) -> Term:
        count = len(range(stage.batch_size)[group.shard(stage.batch_size)])
        stored = self._problem.train.peek(2 if stage.level.window else min(count, self._usual))
        term = example_term(self._problem, stored, stage.level, count)
        return term._replace(batch=term.batch.repeated(count))

    def _wants_graph(self, stage: Stage) -> bool:
        replica, budget = self._replica, self._problem.config.budget
        if stage.coarser or stage.pipeline or not has_graphs(replica.device):
            return False
        if needs_closure(replica.optimizer) or replica.updater.scales_loss:
            return False
        if replica.tuning.graphs is not None:
            return replica.tuning.graphs
        # Nothing could tell whether a plain function depends on more than its arguments.
        if not (
            replica.objective.takes_logits
            or isinstance(replica.objective.users_loss, nn.Module | None)
        ):
            return False
        steps = budget.steps(self._problem.train.epoch_size, stage.batch_size)
        if steps is None:
            return stage.share * budget.amount >= GRAPHED_SECONDS
        return stage.share * steps >= GRAPHED_STEPS
