"""The parts that one process runs during a stage of the plan: its own, or else all of them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from coarsefine.data.samples import Batch
from coarsefine.executors.pipeline.auxiliary import Auxiliary, auxiliary_store
from coarsefine.executors.pipeline.filters import shrunk
from coarsefine.executors.pipeline.messages import Command, Field, Form, Line, Local, Remote
from coarsefine.executors.pipeline.stage import Border, Part
from coarsefine.executors.replica import SingleDevice
from coarsefine.optim.schedule import settings_of
from coarsefine.plan import Split, Stage
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.surgery.cuts import Chain, Cut
from coarsefine.surgery.state import tensors
from coarsefine.training.handover import State, copied


@dataclass(frozen=True)
class Assignment:
    """What every rank needs to know of a stage of the plan."""

    stage: Stage
    example: Batch
    """Two samples as a step gives them to the model and the loss."""
    count: int
    """The number of training samples."""
    betas: list[float]
    """The penalty's weight at each cut, where variables are stored."""
    dtypes: list[torch.dtype]
    """In which each cut's values travel. A rank on other hardware may compute in another."""

    @property
    def split(self) -> Split:
        assert self.stage.split is not None
        return self.stage.split


def cut_up(
    executor: SingleDevice, stage: Stage, inputs: Tensor
) -> tuple[list[Cut], list[nn.Module]]:
    assert stage.split is not None
    inputs = inputs.to(executor.device)
    with executor.computing(stage.level):
        chain = Chain(executor.model, inputs)
        cuts = [chain.find(name) for name in stage.split.cuts]
        if executor.half is not None and not stage.split.stores:
            # Values cross in the type that they have there, or the later parts would lose the gain.
            cuts = executor.mixed(partial(chain.retyped, cuts, inputs[[0, -1]]), widened=False)
    return cuts, chain.pieces(cuts)


def owned(model: nn.Module, piece: nn.Module) -> dict[str, Tensor]:
    """The model's tensors that a piece uses, by their names in the model."""
    used = {id(tensor) for tensor in tensors(piece).values()}
    return {name: tensor for name, tensor in tensors(model).items() if id(tensor) in used}


class Station:
    def __init__(
        self,
        executor: SingleDevice,
        assignment: Assignment,
        pipeline_group: ProcessGroup,
        cuts: list[Cut],
        pieces: list[nn.Module],
    ) -> None:
        self._executor, self._assignment, self._pipeline_group = (
            executor,
            assignment,
            pipeline_group,
        )
        split, level = assignment.split, assignment.stage.level
        here = range(len(pieces)) if pipeline_group.size == 1 else [pipeline_group.rank]
        self._names = list(owned(executor.model, pieces[pipeline_group.rank]))
        ends = [self._ends(index, split.lag(0) + 2) for index in range(len(cuts))]
        store = auxiliary_store(executor.recipe.tuning, pipeline_group.size)
        self.parts = []
        for index in here:
            above = self._border(cuts, index - 1, ends[index - 1][1]) if index else None
            below = self._border(cuts, index, ends[index][0]) if index < len(cuts) else None
            auxiliary = None
            if split.stores and below is not None:
                samples = assignment.count, *below.shape
                auxiliary = Auxiliary(
                    split, assignment.betas[index], samples, below.cut.dtype, store
                )
            if above is not None:
                above.line.expect(above.down)
            piece, lag = pieces[index], split.lag(index)
            self.parts.append(Part(executor, level, index, piece, (above, below), lag, auxiliary))

    def obey(self, command: Command) -> list[State]:
        """Every rank does this in turn. The first is given each rank's answer."""
        if self._pipeline_group.size > 1:
            self.parts[0].pass_on(command)
        for part in reversed(self.parts):
            part.drain()
            if command == Command.END:
                part.catch_up(0)
        if command == Command.DRAIN:
            return []
        reply: State = {"finite": all(part.is_finite() for part in self.parts)}
        if not self._pipeline_group.is_leader:
            named = tensors(self._executor.model)  # A module may have replaced a buffer.
            reply["tensors"] = copied({name: named[name] for name in self._names})
        if command != Command.WEIGHTS:
            reply["moments"] = copied(self._executor.optimizer.state_dict()["state"])
        if command == Command.STATE:
            reply["parts"] = [copied(part.state_dict()) for part in self.parts]
        if command == Command.END:
            reply["figures"] = [part.figures() for part in self.parts]
        return self._pipeline_group.gather(reply)

    def _ends(self, index: int, depth: int) -> tuple[Line, Line]:
        """A cut's line, as the part above it and the part below it hold it."""
        if self._pipeline_group.size == 1:
            return Local.pair()
        return Remote(self._pipeline_group, index + 1, depth), Remote(
            self._pipeline_group, index, depth
        )

    def _border(self, cuts: list[Cut], index: int, line: Line) -> Border:
        assignment, executor, cut = self._assignment, self._executor, cuts[index]
        size, targets = assignment.stage.batch_size, assignment.example[1]
        shape = shrunk(cut, assignment.split.downsample)
        values = Field((size, *shape), assignment.dtypes[index], executor.channels_last)
        labels = Field((size, *targets.shape[1:]), targets.dtype), Field((size,), torch.int64)
        down = Form(1 + len(settings_of(executor.optimizer)), values, *labels)
        return Border(cut, shape, line, down, Form(2, values))
