"""What every rank but the first does in a layer-parallel run: it runs the part that it is given."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from coarsefine.executors.pipeline.messages import Command, Parcel
from coarsefine.executors.pipeline.worker import Assignment, Station, cut_up
from coarsefine.executors.replica import Manner, SingleDevice
from coarsefine.runtime.distributed import Team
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


def follow(model: nn.Module, feed: Feed, crew: Team) -> Any:
    """Serve one stage of the plan after another. Returns what the first rank deals out after."""
    executor = None
    try:
        while isinstance(order := crew.deal(), Briefing):
            objective = Objective(feed.recipe, feed.device, *order.objective)
            executor = executor or SingleDevice(model, objective, feed, order.sample)
            _serve(_set_up(executor, order, crew), crew)
        return order
    finally:
        if executor is not None:
            executor.release()


def _set_up(executor: SingleDevice, briefing: Briefing, crew: Team) -> Station:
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
    station = Station(executor, assignment, crew, *cut_up(executor, assignment.stage, inputs))
    [part] = station.parts
    if briefing.carried:
        part.load_state_dict(briefing.carried)
        if part.auxiliary:
            crew.pass_on(part.auxiliary.cells, 0, crew.rank)
    return station


def _serve(station: Station, crew: Team) -> None:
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
            crew.pass_on(part.auxiliary.cells, crew.rank, 0)
