"""The fast paths during training: compiles a stage or records a graph, and watches rounding."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from coarsefine.estimators.one_level import example_term
from coarsefine.executors.compiling import Compiled
from coarsefine.executors.fast_path import FastPath
from coarsefine.executors.graphed_update import GraphedUpdate
from coarsefine.executors.graphs import CudaGraph, may_record_passes, wants_graphs
from coarsefine.executors.replica import Term
from coarsefine.optim.updater import can_be_recorded
from coarsefine.plans import Stage
from coarsefine.runtime.cudnn import searching
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.surgery.messages import shared_norms
from coarsefine.training import rounding
from coarsefine.training.stages import StageState
from coarsefine.training.state import TrainingState

CHECKED_SAMPLES = 16


class FastPaths:
    def __init__(self, state: TrainingState, emit: Callable[..., None]) -> None:
        self._problem, self._controller, self._clock = state.problem, state.controller, state.clock
        self._replica, self._emit = state.executor.replica, emit
        self._evaluation_batch_size = state.evaluator.batch_size
        self._state, self._decisions = state, list[str]()
        if state.controller.position.has_left_16_bits:
            self._replica.precision.disable_autocast()

    @contextmanager
    def for_stage(self, state: StageState, group: ProcessGroup) -> Iterator[None]:
        """Surround a stage's steps, with the fastest way to their gradients and their updates."""
        stage, replica = self._controller.plan[state.stage], self._state.learner.executor.replica
        updating: AbstractContextManager[None] = nullcontext()
        if wants_graphs(replica, self._problem, stage) and can_be_recorded(replica.optimizer):
            update = GraphedUpdate(replica.updater, replica.device)
            updating, self._decisions = update.enabled(), update.decisions
        with self._for_gradient(state, group), updating:
            yield

    def _for_gradient(self, state: StageState, group: ProcessGroup) -> AbstractContextManager[None]:
        """Compile the stage if the plan says so and it has not failed, or else try a graph."""
        replica, stage = self._replica, self._controller.plan[state.stage]
        # Each rank tries a fast path on its own, where batch norm cannot be synchronised.
        if stage.refines or (group.size > 1 and shared_norms(replica.model)):
            return nullcontext()
        asked = replica.tuning.compile
        if stage.compiled and state.compiled is not False and asked is not False:
            term = self._term(stage, group)
            compiled = Compiled(replica, term)
            state.compiled = self._attempt(compiled, stage, term, bool(state.compiled or asked))
            if state.compiled:
                return compiled.enabled()
        is_wanted = wants_graphs(replica, self._problem, stage)
        if is_wanted and may_record_passes(replica, stage, group.size):
            term = self._term(stage, group)
            graph = CudaGraph(replica, term)
            if self._attempt(graph, stage, term, bool(replica.tuning.graphs), to_full=False):
                return graph.enabled()
        return nullcontext()

    def after_step(self, state: StageState, group: ProcessGroup, term: Term) -> None:
        """Now and then, see whether rounding has begun to matter. `term` is of the last step."""
        replica, position = self._replica, self._controller.position
        while self._decisions:
            self._emit("decision", text=self._decisions.pop(0))
        # The two models of a pair would not agree, so a fusion keeps its precision until it ends.
        if state.model or replica.is_pipelined or not rounding.is_watched(replica):
            return
        if self._controller.refines:  # Only the correction is rounded.
            return
        step, point = (
            self._controller.steps(state),
            int(rounding.CHECKS * self._controller.progress()),
        )
        last_step, last_point = position.rounding_checked
        if point <= last_point or step < last_step + rounding.MIN_GAP:
            return
        position.rounding_checked = step, point
        some = term.batch[: replica.samples_with_room(CHECKED_SAMPLES, term.batch.grid)]
        with self._clock.phase("probing"):
            share = group.broadcast(rounding.rounding_share(replica, some, term.level))
        if text := rounding.refine_if_needed(replica, share):
            position.has_left_16_bits = True
            self._emit("decision", text=text)

    def _attempt(
        self, path: FastPath, stage: Stage, term: Term, required: bool, **details: object
    ) -> bool:
        """Try a fast path on `term`, emit the decision, and return whether to take the path."""

        def time_step() -> float:
            with self._replica.trial_step():
                return self._replica.time_gradient([term])

        with self._clock.phase("compiling"), searching(is_long=stage.compiled):
            outcome = path.attempt(time_step, required)
        self._emit("decision", text=outcome.reason, **details)
        return outcome.is_accepted

    def _term(self, stage: Stage, group: ProcessGroup) -> Term:
        count = len(range(stage.batch_size)[group.shard(stage.batch_size)])
        stored = self._problem.train.peek(
            2 if stage.level.window else min(count, self._evaluation_batch_size)
        )
        term = example_term(self._problem, stored, stage.level, count)
        return term._replace(batch=term.batch.repeated(count))
