"""What every rank but the first does in a layer-parallel run: it runs one pipeline stage."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.executors.pipeline.messages import Command, Message
from coarsefine.executors.pipeline.worker import PipelineSetup, Worker, cut_model
from coarsefine.executors.replica import ExecutionSettings, Replica
from coarsefine.runtime.cudnn import searching
from coarsefine.runtime.distributed import Mesh, ProcessGroup
from coarsefine.surgery.state import State, tensors
from coarsefine.tasks.objective import Objective, TaskSpec


@dataclass(frozen=True)
class Assignment:
    """What the first rank sends to another when a stage of the plan begins."""

    setup: PipelineSetup
    task: TaskSpec
    choices: dict[str, Any]
    """The options that the first rank has settled."""
    full_example: Batch
    """Inputs at full resolution."""
    settings: ExecutionSettings
    tensors: dict[str, Tensor]
    optimizer: State
    resumed: State
    """The pipeline stage's own state, if it was under way at the checkpoint."""


def follow(model: nn.Module, recipe: Recipe, device: torch.device, mesh: Mesh) -> Any:
    """Run one assignment after another. Return the first thing sent that is no assignment."""
    replica, group = None, mesh.stages
    try:
        while isinstance(received := group.scatter(), Assignment):
            if replica is None:
                recipe = replace(recipe, **received.choices)
                objective = Objective(recipe, received.task, device)
                example = received.full_example.map(lambda tensor: tensor.to(device))
                replica = Replica(model, recipe, objective, example, is_pipelined=True)
            worker = _make_worker(replica, received, mesh)
            with searching(is_long=False):
                _serve(worker, group)
        return received
    finally:
        if replica is not None:
            replica.release()


def _make_worker(replica: Replica, assignment: Assignment, mesh: Mesh) -> Worker:
    setup, group = assignment.setup, mesh.stages
    example = setup.example.map(lambda tensor: tensor.to(replica.device).contiguous())
    replica.set_channels_last(False)
    replica.head.survey(example)
    replica.head.resize(setup.level.shape)
    replica.adopt(assignment.settings)
    named = tensors(replica.model)
    for name, values in assignment.tensors.items():
        named[name].data.copy_(values)
    replica.optimizer.load_state_dict(assignment.optimizer)
    cuts, pieces = cut_model(replica, setup.pipeline, setup.level, example)
    worker = Worker(replica, setup, mesh, cuts, pieces)
    [stage] = worker.stages
    if assignment.resumed:
        stage.load_state_dict(assignment.resumed)
        if stage.auxiliary:
            group.transfer(stage.auxiliary.cells, 0, group.rank)
    return worker


def _serve(worker: Worker, group: ProcessGroup) -> None:
    [stage], paused = worker.stages, True
    while True:
        received = stage.receive(count_wait=not paused)
        if isinstance(received, Message):
            stage.forward(received)
            stage.apply_updates()
        else:
            worker.execute(received)
        if received is Command.END:
            return
        if received is Command.STATE and stage.auxiliary:
            group.transfer(stage.auxiliary.cells, group.rank, 0)
        # After these the first rank evaluates or writes a checkpoint.
        paused = received is Command.WEIGHTS or received is Command.STATE
