"""The pipeline stages that one process runs: its own, or all of them if it is alone."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.executors.pipeline.auxiliary import AuxiliaryVariables, auxiliary_store
from coarsefine.executors.pipeline.channels import Channel, Link, LocalChannel, RemoteChannel
from coarsefine.executors.pipeline.filters import filtered_shape
from coarsefine.executors.pipeline.messages import BufferFormat, Command, TensorSpec
from coarsefine.executors.pipeline.stage import PipelineStage
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level
from coarsefine.optim.average import using_average
from coarsefine.optim.schedule import scheduled_values
from coarsefine.plans import Pipeline
from coarsefine.runtime.distributed import Mesh
from coarsefine.surgery.cuts import Chain, Cut
from coarsefine.surgery.state import State, cpu_copy, tensors


@dataclass(frozen=True)
class PipelineSetup:
    """What every rank needs to know of a stage of the plan."""

    pipeline: Pipeline
    level: Level
    batch_size: int
    """The most samples that one copy of the pipeline gets."""
    example: Batch
    """Two samples as a step gives them to the model and the loss."""
    samples: int
    """The number of training samples."""
    betas: list[float]
    """The penalty's weight at each cut, where variables are stored."""
    dtypes: list[torch.dtype]
    """In which each cut's values are sent. A rank on other hardware may compute in another."""


def cut_model(
    replica: Replica, pipeline: Pipeline, level: Level, batch: Batch
) -> tuple[list[Cut], list[nn.Module]]:
    """Return the cuts, and the layers of each pipeline stage."""
    batch = batch.map(lambda tensor: tensor.to(replica.device))
    with replica.computing_at(level):
        chain = Chain(replica.model, batch)
        cuts = [chain.find(name) for name in pipeline.cuts]
        if replica.precision.dtype is not None and not pipeline.stores_variables:
            # Values cross in the type that they have there, or later stages would lose the gain.
            retype = partial(chain.with_current_dtypes, cuts, batch[[0, -1]])
            cuts = replica.precision.autocast(retype, to_float32=False)
    return cuts, chain.pieces(cuts)


def tensors_used_by(layers: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of some of a model's layers, by their names in the model."""
    used = {id(tensor) for tensor in tensors(layers).values()}
    return {name: tensor for name, tensor in tensors(model).items() if id(tensor) in used}


class Worker:
    def __init__(
        self,
        replica: Replica,
        setup: PipelineSetup,
        mesh: Mesh,
        cuts: list[Cut],
        pieces: list[nn.Module],
    ) -> None:
        group = mesh.stages
        self._replica, self.setup, self._group, self.cuts = replica, setup, group, cuts
        pipeline = setup.pipeline
        self._tensor_names = list(tensors_used_by(pieces[group.rank], replica.model))
        channels = [self._channel_ends(index) for index in range(len(cuts))]
        store = auxiliary_store(replica.tuning, group.size * mesh.copies.size)
        self.stages = []
        for index in range(len(pieces)) if group.size == 1 else [group.rank]:
            previous = following = auxiliary = None
            if index < len(cuts):
                following = self._link(index, channels[index][0])
                if pipeline.stores_variables:
                    shape, dtype = (setup.samples, *following.shape), following.cut.dtype
                    auxiliary = AuxiliaryVariables(
                        pipeline, setup.betas[index], shape, dtype, store, mesh.copies
                    )
            if index > 0:
                previous = self._link(index - 1, channels[index - 1][1])
                previous.channel.expect(previous.forward)
            links, layers = (previous, following), pieces[index]
            self.stages.append(
                PipelineStage(
                    replica, setup.level, pipeline, index, layers, links, auxiliary, mesh.copies
                )
            )

    def execute(self, command: Command) -> list[State]:
        """Carry out a command, as every rank does in turn. The first gets each rank's reply."""
        if self._group.size > 1:
            self.stages[0].relay(command)
        for stage in reversed(self.stages):
            stage.drain()
            if command == Command.END:
                stage.apply_updates(lag=0)
        if command == Command.DRAIN:
            return []
        reply: State = {"finite": all(stage.updates_are_finite() for stage in self.stages)}
        if not self._group.is_leader:
            named = tensors(self._replica.model)  # A module may have replaced a buffer.
            to_evaluate = command == Command.WEIGHTS
            with using_average(self._replica.optimizer) if to_evaluate else nullcontext():
                reply["tensors"] = cpu_copy({name: named[name] for name in self._tensor_names})
        if command != Command.WEIGHTS:
            reply["moments"] = cpu_copy(self._replica.optimizer.state_dict()["state"])
        if command == Command.STATE:
            reply["stages"] = [cpu_copy(stage.state_dict()) for stage in self.stages]
        if command == Command.END:
            reply["statistics"] = [stage.statistics() for stage in self.stages]
        return self._group.gather(reply)

    def _channel_ends(self, index: int) -> tuple[Channel, Channel]:
        """Return a cut's channel, as the stage before it and the stage after it hold it."""
        if self._group.size == 1:
            return LocalChannel.pair()
        depth = self.setup.pipeline.lag(0) + 2
        to = partial(RemoteChannel, self._group, depth=depth, device=self._replica.device)
        return to(index + 1), to(index)

    def _link(self, index: int, channel: Channel) -> Link:
        setup, replica, size = self.setup, self._replica, self.setup.batch_size
        shape = filtered_shape(self.cuts[index], setup.pipeline.downsample)
        activations = TensorSpec((size, *shape), setup.dtypes[index], replica.channels_last)
        others = [TensorSpec((size, *x.shape[1:]), x.dtype) for x in setup.example.tensors[1:]]
        rows = TensorSpec((size,), torch.int64)
        numbers = 1 + len(scheduled_values(replica.optimizer))
        forward = BufferFormat(numbers, activations, *others, rows)
        backward = BufferFormat(2, activations)
        return Link(self.cuts[index], shape, setup.example.entries, channel, forward, backward)
