"""Passing weights from one stage to the next, where that is more than resizing the head."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from coarsefine.executors.replica import SingleDevice
from coarsefine.plan import Plan, Stage
from coarsefine.surgery.state import tensors

State = dict[str, Any]


def copied(state: State) -> State:
    """A copy in the host's memory, which an optimizer's steps cannot reach."""
    return tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), state)


class Handovers:
    def __init__(self, executor: SingleDevice, plan: Plan) -> None:
        self._executor = executor
        restarts = any(stage.handover in ("transfer", "fresh") for stage in plan)
        self.untrained = copied(executor.state_dict()) if restarts else {}
        """The model as it was given. Summing a random head's weights over coarser cells gives them
        the variance that their initialiser would have chosen there."""

    def enter(self, stage: Stage) -> None:
        executor = self._executor
        if stage.handover == "transfer":
            self.fuse(self.untrained, stage)
        elif stage.handover == "fresh":
            executor.load_state_dict(copied(self.untrained))
        executor.enter(stage.level.shape)

    def fuse(self, dense: State, stage: Stage) -> None:
        """Keep the model's bottom, and take the top from `dense`, at the level of `stage`.

        A branch's optimizer moments stay with their weights. Otherwise the optimizer restarts.
        """
        executor, optimizer = self._executor, self._executor.optimizer
        executor.enter(stage.level.shape)
        bottom = {
            name: (tensor.detach().clone(), optimizer.state.get(tensor))
            for name, tensor in tensors(executor.model).items()
            if name not in stage.top
        }
        executor.load_state_dict(copied(dense))
        executor.enter(stage.level.shape)
        named = tensors(executor.model)
        for name, (values, moments) in bottom.items():
            named[name].data.copy_(values)
            if moments:
                optimizer.state[named[name]] = moments
        if stage.handover != "branch" or isinstance(optimizer, torch.optim.LBFGS):
            optimizer.state.clear()
