"""What every rank but the first does in a layer-parallel run: it runs the part that it is given."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from coarsefine.executors.pipeline.messages import Command, Parcel
from coarsefine.executors.pipeline.worker import Assignment, Station, cut_up
from coarsefine.executors.replica import Manner, SingleDevice
from coarsefine.runtime.distributed import ProcessGroup
from coarsefine.surgery.state import tensors
from coarsefine.tasks.objective import Objective, Terms
from coarsefine.tasks.preprocessing import Feed
from coarsefine.training.handover import State


@dataclass(frozen=True)
class Briefing:
    assignment: Assignment
    objective: Terms
    sample: Tensor
    """Stored inputs at full resolution."""
    manner: Manner
    tensors: dict[str, Tensor]
    optimizer: State
    carried: State
    """The part's own state, if the stage resumes."""


def follow(model: nn.Module, feed: Feed, pipeline_group: ProcessGroup) -> Any:
    """Serve one stage of the plan after another. Returns what the first rank deals out after."""
    executor = None
    try:
        while isinstance(order := pipeline_group.scatter(), Briefing):
            objective = Objective(feed.recipe, feed.device, *order.objective)
            executor = executor or SingleDevice(model, objective, feed, order.sample)
            _serve(_set_up(executor, order, pipeline_group), pipeline_group)
        return order
    finally:
        if executor is not None:
            executor.release()


def _set_up(executor: SingleDevice, briefing: Briefing, pipeline_group: ProcessGroup) -> Station:
    assignment = briefing.assignment
    inputs = assignment.example[0].to(executor.device).contiguous()
    executor.drop_float16()
    executor.set_layout(False)
    executor.head.survey(inputs)
    executor.head.resize(assignment.stage.level.shape)
    executor.adopt(briefing.manner)
    named = tensors(executor.model)
    for name, values in briefing.tensors.items():
        named[name].data.copy_(values)
    executor.optimizer.load_state_dict(briefing.optimizer)
    station = Station(
        executor, assignment, pipeline_group, *cut_up(executor, assignment.stage, inputs)
    )
    [part] = station.parts
    if briefing.carried:
        part.load_state_dict(briefing.carried)
        if part.auxiliary:
            pipeline_group.pass_on(part.auxiliary.cells, 0, pipeline_group.rank)
    return station


def _serve(station: Station, pipeline_group: ProcessGroup) -> None:
    [part] = station.parts
    order: Parcel | Command = Command.STATE
    while order is not Command.END:
        order = part.listen(counted=isinstance(order, Parcel) or order is Command.DRAIN)
        if isinstance(order, Parcel):
            part.advance(order)
            part.catch_up()
            continue
        station.obey(order)
        if order is Command.STATE and part.auxiliary:
            pipeline_group.pass_on(part.auxiliary.cells, pipeline_group.rank, 0)
