"""The layer-parallel executor. Its rank runs the trainer and the first pipeline stage.

To the trainer it is one device. The other ranks see no data, clock or files: all that they need
comes with each batch, so no step has to wait for a decision.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, DivergedError
from coarsefine.executors.base import Emit, Executor
from coarsefine.executors.data_parallel import check_data_parallel
from coarsefine.executors.pipeline.auxiliary import (
    auxiliary_store,
    initial_betas,
    stored_dtype,
    stored_shape,
)
from coarsefine.executors.pipeline.filters import filtered_shape
from coarsefine.executors.pipeline.follower import Assignment
from coarsefine.executors.pipeline.messages import Command, Message, Number
from coarsefine.executors.pipeline.worker import PipelineSetup, Worker, cut_model, tensors_used_by
from coarsefine.executors.replica import Replica, Term
from coarsefine.optim.schedule import scheduled_values
from coarsefine.plans import Stage
from coarsefine.runtime.clock import now
from coarsefine.runtime.distributed import LostRankError, Mesh, ProcessGroup
from coarsefine.runtime.interrupts import Interrupted
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.messages import shared_norms
from coarsefine.surgery.state import State, cpu_copy, tensors
from coarsefine.surgery.state_dicts import copy_of_state, load_state
from coarsefine.tasks.problem import Problem

EXAMPLE_SAMPLES = 8


class PipelineExecutor(Executor):
    def __init__(self, replica: Replica, problem: Problem) -> None:
        if any(split and split.replicas > 1 for split in (problem.train, problem.val)):
            raise CoarsefineError(
                "A loader has a DistributedSampler, but in layer-parallel training the first rank "
                "reads every sample. Leave the sampler out."
            )
        if problem.config.accumulate > 1:
            raise CoarsefineError(
                "Layer-parallel training does not accumulate gradients. Leave accumulate out: a "
                "rank holds only its own stage's activations, so a larger batch_size may fit."
            )
        self.replica, self._problem, self._group = replica, problem, problem.pipeline_group
        self._copies = problem.group
        if self._copies.size > 1:
            if shared_norms(model := replica.model):
                raise CoarsefineError(
                    "Several pipelines cannot synchronise a SyncBatchNorm. Use plain batch norm, "
                    "or as many stages as ranks."
                )
            check_data_parallel(replica.device, self._copies)
            load_state(model, self._copies.run_on_leader(lambda: copy_of_state(model)))
        self._rows_under_way: deque[Array] = deque()
        """For the batches whose reply is awaited, the samples of all copies."""
        self._worker: Worker | None = None
        self._resumed: State | None = None
        """What the pipeline stages had under way at the checkpoint that was loaded."""
        self._violations: list[Number] = []
        self._last_step_ended: float | None = None
        self._updates_are_finite = True

    @contextmanager
    def running(self, stage: Stage, group: ProcessGroup, emit: Emit) -> Iterator[None]:
        worker = self._begin(stage)
        try:
            yield
        except (Exception, Interrupted) as error:
            if self._group.size > 1 and can_wind_down(error, self._copies):
                self._end(worker)
            raise
        else:
            emit("layers", parts=self._end(worker))
        finally:
            self._worker = None

    def step(self, terms: Sequence[Term]) -> Tensor | None:
        """Send a batch on. Return the loss of the one whose gradient was applied, if one was."""
        assert self._worker is not None
        [term], (first, *others) = terms, self._worker.stages
        waited = first.usage.waiting_seconds
        if self._last_step_ended is not None:  # Since then this rank has drawn the batch.
            first.usage.busy_seconds += now() - self._last_step_ended
        update = first.apply_updates()
        rows = np.zeros(len(term.batch), np.int64) if term.rows is None else term.rows
        if first.auxiliary:
            self._wait_for_variables(self._worker, np.concatenate(self._copies.all_gather(rows)))
        batch, scheduled = (
            self.replica.in_memory_format(term.batch),
            scheduled_values(self.replica.optimizer),
        )
        first.forward(Message(batch, torch.from_numpy(rows), torch.initial_seed(), scheduled))
        for stage in others:
            message = stage.receive()
            assert isinstance(message, Message)
            stage.forward(message)
        for stage in reversed(others):
            stage.apply_updates()
        if self._group.size > 1:
            self.exchange_seconds += first.usage.waiting_seconds - waited
        self._last_step_ended = now()
        if update is None:
            return None
        if first.auxiliary:
            self._violations.append(update.violation / len(self._worker.cuts))
        if isinstance(update.loss, Tensor):
            return update.loss
        return torch.tensor(update.loss, dtype=torch.float64, device="cpu")

    def _wait_for_variables(self, worker: Worker, rows: Array) -> None:
        """Drain the pipeline if an epoch has ended, and one of these samples' λ is not back."""
        while len(self._rows_under_way) > len(worker.stages[0].unanswered):
            self._rows_under_way.popleft()
        if any(np.isin(rows, earlier).any() for earlier in self._rows_under_way):
            worker.execute(Command.DRAIN)
        self._rows_under_way.append(rows)

    def pop_statistics(self) -> dict[str, float]:
        violations, self._violations = self._violations, []
        return {"violation": math.fsum(violations) / len(violations)} if violations else {}

    def gather_weights(self) -> None:
        if self._worker is not None:
            self._command(self._worker, Command.WEIGHTS)

    def weights_are_finite(self) -> bool:
        self.gather_weights()
        return self._updates_are_finite and self.replica.weights_are_finite()

    def state_dict(self) -> State:
        if (worker := self._worker) is None:
            return self.replica.state_dict() | {"pipeline": self._resumed}
        buffers = [self._variables_at(worker, index) for index in range(len(worker.setup.betas))]
        replies = self._command(worker, Command.STATE)
        stages = [stage for reply in replies for stage in reply["stages"]]
        for index, buffer in enumerate(buffers):
            is_local = index < len(worker.stages)
            stages[index]["cells"] = buffer if is_local else self._group.transfer(buffer, index, 0)
        state = self.replica.state_dict()
        state["pipeline"] = {"betas": worker.setup.betas, "parts": stages}
        state["optimizer"]["state"] = _all_moments(replies)
        return state

    def load_state_dict(self, state: State) -> None:
        self.replica.load_state_dict(state)
        self._resumed = state["pipeline"]

    def _begin(self, stage: Stage) -> Worker:
        """Cut the model, and give every rank its pipeline stage."""
        problem, pipeline, level = self._problem, stage.pipeline, stage.level
        assert pipeline is not None
        resumed, self._resumed = self._resumed, None
        reseed(problem.config.seed, "example")
        stored = problem.train.peek(EXAMPLE_SAMPLES)
        batch = problem.prepare_at(stored, level, training=not pipeline.stores_variables)
        cuts, pieces = cut_model(self.replica, pipeline, level, batch)
        if resumed:
            betas, states = resumed["betas"], [dict(state) for state in resumed["parts"]]
        else:
            betas = initial_betas(self.replica, pipeline, level, cuts, pieces, batch)
            states = [{} for _ in pieces]
        variables = [state.pop("cells", None) for state in states]
        example, dtypes = _on_cpu(batch[:2]), [cut.dtype for cut in cuts]
        size, betas = self._copies.largest_shard(stage.batch_size), self._copies.broadcast(betas)
        setup = PipelineSetup(pipeline, level, size, example, problem.train.count, betas, dtypes)
        # What may fail comes before the assignments, after which the others wait for batches.
        self._worker = worker = Worker(
            self.replica, setup, Mesh(self._group, self._copies), cuts, pieces
        )
        if self._group.size > 1:
            self._assign(setup, pieces, states)
            for rank, theirs in enumerate(variables[1:], 1):
                if theirs is not None:
                    self._group.transfer(theirs, 0, rank)
        for local, state, own in zip(worker.stages, states, variables, strict=False):
            if state:
                local.load_state_dict(state)
            if local.auxiliary and own is not None:
                local.auxiliary.cells.copy_(own)
        self._last_step_ended = None
        return worker

    def _assign(self, setup: PipelineSetup, pieces: list[nn.Module], states: list[State]) -> None:
        """Send each rank its layers' weights and optimizer state, and keep only the first's."""
        replica, optimizer = self.replica, self.replica.optimizer
        whole = optimizer.state_dict()
        numbered = [id(p) for group in optimizer.param_groups for p in group["params"]]
        config, example = self._problem.config, _on_cpu(self._problem.example())
        choices: dict[str, Any] = {"average": config.average}
        if config.optimizer_name is not None:
            choices["optimizer"] = config.optimizer_name
        shared = setup, replica.objective.spec, choices, example, replica.settings
        assignments = []
        for piece, state in zip(pieces, states, strict=True):
            own = tensors_used_by(piece, replica.model)
            ids = {id(tensor) for tensor in own.values()}
            moments = {n: value for n, value in whole["state"].items() if numbered[n] in ids}
            assignments.append(
                Assignment(*shared, cpu_copy(own), cpu_copy(whole | {"state": moments}), state)
            )
        optimizer.load_state_dict(self._group.scatter(assignments).optimizer)

    def _end(self, worker: Worker) -> list[dict[str, Any]]:
        """Take the whole model and optimizer back. Return each pipeline stage's statistics."""
        replies, optimizer = self._command(worker, Command.END), self.replica.optimizer
        if self._group.size > 1:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": _all_moments(replies)})
        return [statistics for reply in replies for statistics in reply["statistics"]]

    def _command(self, worker: Worker, command: Command) -> list[State]:
        """Return each rank's reply to a command, and put their weights into this rank's model."""
        replies, named = worker.execute(command), tensors(self.replica.model)
        for reply in replies[1:]:
            for name, values in reply["tensors"].items():
                named[name].data.copy_(values)
        self._updates_are_finite = all(reply["finite"] for reply in replies)
        self._last_step_ended = None
        return replies

    def _variables_at(self, worker: Worker, index: int) -> Tensor:
        """Return a cut's auxiliary variables, or a buffer for them if another rank has them."""
        if index < len(worker.stages) and (own := worker.stages[index].auxiliary):
            return own.cells
        pipeline, cut = worker.setup.pipeline, worker.cuts[index]
        shape = worker.setup.samples, *filtered_shape(cut, pipeline.downsample)
        store = auxiliary_store(self.replica.tuning, self._group.size**2)
        return torch.from_numpy(
            store.allocate(stored_shape(pipeline, shape), stored_dtype(cut.dtype))
        )


def can_wind_down(error: BaseException, copies: ProcessGroup) -> bool:
    """Return whether a pipeline can end in good order. With copies, all must have the error."""
    if copies.size > 1:
        return isinstance(error, DivergedError | Interrupted)
    return not isinstance(error, LostRankError)


def _all_moments(replies: list[State]) -> State:
    return {number: moments for reply in replies for number, moments in reply["moments"].items()}


def _on_cpu(batch: Batch) -> Batch:
    return batch.map(lambda tensor: tensor.to("cpu", copy=True))
