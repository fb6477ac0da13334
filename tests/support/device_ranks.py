"""A pipeline on two ranks that each have a stand-in device. Under torchrun it saves each result."""

import os
import sys
from pathlib import Path

import torch
from helpers import bright_or_dark, fit, weights
from scenarios import deep

import coarsefine as cf
from coarsefine.executors.pipeline.stage import PipelineStage

COUPLINGS = "streaming", "penalty"


def trained(coupling, device):
    model, method = deep(dropout=0).float(), cf.LayerParallel(coupling, cuts=["2"], serial=0)
    options = {"optimizer": torch.optim.SGD, "lr": 0.05, "tuning": cf.Tuning(mixed_precision=False)}
    data = bright_or_dark(48, (16, 16))
    fit(model, data, method=method, steps=16, batch_size=4, device=device, **options)
    return weights(model)


if __name__ == "__main__":
    import stand_in

    forward, waits = PipelineStage.forward, []
    PipelineStage.forward = lambda *x: waits.append(stand_in.state.counts["waits"]) or forward(*x)
    results = {name: trained(name, "standin") for name in COUPLINGS}
    torch.save((results, waits), Path(sys.argv[1], f"{os.environ['RANK']}.pt"))
