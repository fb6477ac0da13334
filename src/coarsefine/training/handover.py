"""Passing weights from one stage to the next, where that is more than resizing the head."""

from coarsefine.executors.replica import Replica
from coarsefine.optim.updater import needs_closure
from coarsefine.plans import Plan, Stage
from coarsefine.surgery.state import State, cpu_copy, tensors


def untrained_state(replica: Replica, plan: Plan) -> State:
    """Return a copy of the model as it was given, if a stage of the plan will restart from it.

    Summing a random head's weights over coarser cells gives them the variance that their
    initialiser would have chosen there.
    """
    restarts = any(stage.handover in ("transfer", "fresh") for stage in plan)
    return cpu_copy(replica.state_dict()) if restarts else {}


def hand_over(replica: Replica, stage: Stage, untrained: State) -> None:
    """Give the model the weights and the size with which `stage` begins."""
    if stage.handover == "transfer":
        fuse(replica, untrained, stage)
    elif stage.handover == "fresh":
        replica.load_state_dict(cpu_copy(untrained))
    replica.resize(stage.level.shape)


def fuse(replica: Replica, dense: State, stage: Stage) -> None:
    """Keep the model's bottom, and take the top from `dense`, at the level of `stage`.

    A branch's optimizer moments stay with their weights. Otherwise the optimizer restarts.
    """
    optimizer = replica.optimizer
    replica.resize(stage.level.shape)
    bottom = {
        name: (tensor.detach().clone(), optimizer.state.get(tensor))
        for name, tensor in tensors(replica.model).items()
        if name not in stage.top
    }
    replica.load_state_dict(cpu_copy(dense))
    replica.resize(stage.level.shape)
    named = tensors(replica.model)
    for name, (values, moments) in bottom.items():
        named[name].data.copy_(values)
        if moments:
            optimizer.state[named[name]] = moments
    if stage.handover != "branch" or needs_closure(optimizer):
        optimizer.state.clear()
