"""The layer-parallel executor. Its rank runs the loop and the first part, and directs the others.

To the loop it is one device. The other ranks see no data, clock or files: all that they need comes
down the line with each batch, so no step has to wait for a decision.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError
from coarsefine.estimators.one_level import Term
from coarsefine.executors.pipeline.auxiliary import auxiliary_store, layout, stored_dtype
from coarsefine.executors.pipeline.filters import prolonged, restricted, shrunk
from coarsefine.executors.pipeline.follower import Briefing
from coarsefine.executors.pipeline.messages import Command, Parcel
from coarsefine.executors.pipeline.worker import Assignment, Station, cut_up, owned
from coarsefine.executors.replica import Emit, SingleDevice
from coarsefine.optim.schedule import settings_of
from coarsefine.plan import Plan, Stage
from coarsefine.runtime.distributed import LostRankError
from coarsefine.runtime.interrupts import Interrupted
from coarsefine.runtime.seeds import reseed
from coarsefine.surgery.state import state_preserved, tensors, with_layout
from coarsefine.tasks.problem import Problem
from coarsefine.training.handover import State, copied

SCALE_SAMPLES = 8


class Pipeline(SingleDevice):
    def __init__(self, model: nn.Module, problem: Problem) -> None:
        super().__init__(model, problem.objective, problem.feed, problem.train.peek(2)[0])
        self.drop_float16()
        if any(split and split.replicas > 1 for split in (problem.train, problem.val)):
            raise CoarsefineError(
                "A loader has a DistributedSampler, but in layer-parallel training the first rank "
                "reads every sample. Leave the sampler out."
            )
        if self.recipe.accumulate > 1:
            raise CoarsefineError(
                "Layer-parallel training does not accumulate gradients. Leave accumulate out: a "
                "rank holds only its own stage's activations, so a larger batch_size may fit."
            )
        self._problem, self._pipeline_group = problem, problem.pipeline_group
        self._station: Station | None = None
        self._carried: State | None = None
        """What the parts had under way at the checkpoint that was loaded."""
        self._violations: list[float] = []
        self._left_at: float | None = None
        self._finite = True

    def accept(self, plan: Plan) -> None:
        for split in filter(None, (stage.split for stage in plan)):
            if self._pipeline_group.size not in (1, split.parts):
                raise CoarsefineError(
                    f"The model is cut into {split.parts} stages, and there are "
                    f"{self._pipeline_group.size} ranks. Start {split.parts}, or one that runs the "
                    "stages in turn."
                )

    @contextmanager
    def running(self, stage: Stage, emit: Emit) -> Iterator[None]:
        self._begin(stage)
        try:
            yield
        except (Exception, Interrupted) as error:
            if self._pipeline_group.size > 1 and not isinstance(error, LostRankError):
                self._end()
            raise
        else:
            emit("layers", parts=self._end())
        finally:
            self._station = None

    def step(self, terms: Sequence[Term]) -> Tensor | None:
        """Returns the loss of the batch whose gradient has just been applied, if there is one."""
        assert self._station is not None
        [term], (first, *others) = terms, self._station.parts
        waited, now = first.meter.waiting_seconds, time.perf_counter()
        first.meter.busy_seconds += now - (self._left_at or now)  # It drew the batch.
        update = first.catch_up()
        rows = term.rows if term.rows is not None else np.zeros(len(term.inputs), np.int64)
        if first.auxiliary and any(np.isin(rows, f.parcel.rows).any() for f in first.flights):
            self._station.obey(Command.DRAIN)  # An epoch has ended, and a sample's λ is not back.
        inputs, seed = with_layout(term.inputs, self.channels_last), torch.initial_seed()
        settings = settings_of(self.optimizer)
        first.advance(Parcel(inputs, term.targets, torch.from_numpy(rows), seed, settings))
        for part in others:
            parcel = part.listen()
            assert isinstance(parcel, Parcel)
            part.advance(parcel)
        for part in reversed(others):
            part.catch_up()
        self.exchange_seconds += (first.meter.waiting_seconds - waited) * (
            self._pipeline_group.size > 1
        )
        self._left_at = time.perf_counter()
        if update is not None and first.auxiliary:
            self._violations.append(update.violation / len(self._cuts))
        return update and torch.tensor(update.loss, dtype=torch.float64, device="cpu")

    def readings(self) -> dict[str, float]:
        violations, self._violations = self._violations, []
        return {"violation": math.fsum(violations) / len(violations)} if violations else {}

    def join(self) -> None:
        if self._station is not None:
            self._ask(Command.WEIGHTS)

    def weights_are_finite(self) -> bool:
        self.join()
        return self._finite and super().weights_are_finite()

    def state_dict(self) -> dict[str, Any]:
        if self._station is None:
            return super().state_dict() | {"pipeline": self._carried}
        rooms = [self._room(index) for index in range(len(self._assignment.betas))]
        replies = self._ask(Command.STATE)
        parts = [part for reply in replies for part in reply["parts"]]
        for index, room in enumerate(rooms):
            is_here = index < len(self._station.parts)
            parts[index]["cells"] = (
                room if is_here else self._pipeline_group.pass_on(room, index, 0)
            )
        state: State = super().state_dict()
        state["pipeline"] = {"betas": self._assignment.betas, "parts": parts}
        state["optimizer"]["state"] = _merged(replies)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._carried = state["pipeline"]

    def _begin(self, stage: Stage) -> None:
        problem, carried, self._carried = self._problem, self._carried, None
        reseed(self.recipe.seed, "example")
        assert stage.split is not None
        stored = problem.train.peek(SCALE_SAMPLES)
        inputs, targets = problem.batch_at(stored, stage.level, not stage.split.stores)
        self._cuts, pieces = cut_up(self, stage, inputs)
        betas = carried["betas"] if carried else self._betas(stage, pieces, inputs, targets)
        example = inputs[:2].to("cpu", copy=True), targets[:2].to("cpu", copy=True)
        dtypes = [cut.dtype for cut in self._cuts]
        self._assignment = Assignment(stage, example, problem.train.count, betas, dtypes)
        states = [dict(part) for part in carried["parts"]] if carried else [{} for _ in pieces]
        cells = [state.pop("cells", None) for state in states]
        # What may fail comes before the briefing, after which the others wait for batches.
        self._station = Station(self, self._assignment, self._pipeline_group, self._cuts, pieces)
        if self._pipeline_group.size > 1:
            self._brief(pieces, states)
            for rank, theirs in enumerate(cells[1:], 1):
                if theirs is not None:
                    self._pipeline_group.pass_on(theirs, 0, rank)
        for part, state, own in zip(self._station.parts, states, cells, strict=False):
            if state:
                part.load_state_dict(state)
            if part.auxiliary and own is not None:
                part.auxiliary.cells.copy_(own)
        self._left_at = None

    def _brief(self, pieces: list[nn.Module], states: list[State]) -> None:
        """Give each rank its part's weights and optimizer state, and keep only the first's."""
        whole = self.optimizer.state_dict()
        numbered = [id(p) for group in self.optimizer.param_groups for p in group["params"]]
        sample, briefings = self._problem.train.peek(2)[0].cpu(), []
        shared = self._assignment, self.objective.terms, sample, self.manner
        for piece, state in zip(pieces, states, strict=True):
            own = owned(self.model, piece)
            ids = {id(tensor) for tensor in own.values()}
            moments = {n: value for n, value in whole["state"].items() if numbered[n] in ids}
            briefings.append(
                Briefing(*shared, copied(own), copied(whole | {"state": moments}), state)
            )
        self.optimizer.load_state_dict(self._pipeline_group.scatter(briefings).optimizer)

    def _end(self) -> list[dict[str, Any]]:
        replies = self._ask(Command.END)
        if self._pipeline_group.size > 1:
            whole = self.optimizer.state_dict() | {"state": _merged(replies)}
            self.optimizer.load_state_dict(whole)
        return [figures for reply in replies for figures in reply["figures"]]

    def _ask(self, command: Command) -> list[State]:
        """Each rank's answer. Their weights are put into this rank's model."""
        assert self._station is not None
        replies, named = self._station.obey(command), tensors(self.model)
        for reply in replies[1:]:
            for name, values in reply["tensors"].items():
                named[name].data.copy_(values)
        self._finite, self._left_at = all(reply["finite"] for reply in replies), None
        return replies

    def _room(self, index: int) -> Tensor:
        """The auxiliary variables of a cut, or room for those of another rank."""
        assert self._station is not None
        if index < len(self._station.parts) and (own := self._station.parts[index].auxiliary):
            return own.cells
        split, cut = self._assignment.split, self._cuts[index]
        shape = layout(split, (self._assignment.count, *shrunk(cut, split.downsample)))
        store = auxiliary_store(self.recipe.tuning, self._pipeline_group.size**2)
        return torch.from_numpy(store.allocate(shape, stored_dtype(cut.dtype)))

    def _betas(
        self, stage: Stage, pieces: list[nn.Module], inputs: Tensor, targets: Tensor
    ) -> list[float]:
        """At each cut, the β at which p / 2β is now as large as y / `beta`."""
        split = stage.split
        assert split is not None
        if not split.stores:
            return []
        crossing: list[Tensor] = []
        with state_preserved(self.model), self.computing(stage.level):
            x = with_layout(inputs, self.channels_last).clone()
            for piece, cut in zip(pieces, self._cuts, strict=False):
                crossing.append(restricted(piece(x), shrunk(cut, split.downsample)))
                crossing[-1].requires_grad_().retain_grad()
                x = prolonged(crossing[-1], cut.shape)
            (self.objective.loss(pieces[-1](x), targets) * len(x)).backward()
        gradients = [torch.zeros_like(y) if y.grad is None else y.grad for y in crossing]
        sizes = [max(float(y.detach().norm()), 1e-12) for y in crossing]
        # With no gradient yet, as under a last layer of zeros, a change of y is taken to cost one.
        slopes = [
            float(p.norm()) or len(x) / size for p, size in zip(gradients, sizes, strict=True)
        ]
        return [split.beta * slope / (2 * size) for slope, size in zip(slopes, sizes, strict=True)]


def _merged(replies: list[State]) -> State:
    return {number: moments for reply in replies for number, moments in reply["moments"].items()}
