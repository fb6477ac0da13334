"""The model of the stored runs in fixtures/wrapped-1."""

from types import SimpleNamespace

import torch
from helpers import bright_or_dark, flat
from torch import nn

DATA = bright_or_dark(8, (16, 16))
OPTIONS = {"steps": 12, "method": "progressive", "checkpoint_seconds": 0}


class Described(nn.Sequential):
    """It puts its constructor's arguments into its state, as neuraloperator's models do."""

    def __init__(self):
        super().__init__(*flat(16))

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        state["_metadata"] = {"activation": nn.functional.gelu, "options": SimpleNamespace(a=1)}
        return state


def wrapped(model):
    model[0] = torch.compile(model[0], backend="eager")
    return nn.DataParallel(model)
