"""Layer-parallel runs that the tests repeat in one process. Under torchrun it saves each result."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from helpers import bright_or_dark, fit, waves, weights
from scenarios import deep, refusal, stop_after, uncached

import coarsefine as cf
from coarsefine.executors.pipeline.stage import PipelineStage
from coarsefine.runtime import distributed

X, Y = bright_or_dark(23, (16, 16))
X = X + 3 * waves(23, (16, 16))
COUPLINGS = "streaming", "penalty", "augmented-lagrangian"


class Averaging(torch.nn.Module):
    """Replaces its buffer at every step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x - self.mean


def result(stages, coupling="streaming", train=(X, Y), method=None, seed=0, **options):
    model = deep(seed=seed + distributed.world().rank)
    model.insert(9, Averaging())
    if options.pop("is_divisible", False):  # Without all that depends on the rest of a batch.
        mixing = torch.nn.BatchNorm2d | torch.nn.Dropout | Averaging
        model = torch.nn.Sequential(*(layer for layer in model if not isinstance(layer, mixing)))
    model.to(options.pop("dtype", torch.float64))
    method = cf.LayerParallel(coupling, stages=stages, **method or {})
    shared = {"steps": 20, "batch_size": 6, "augment": cf.Augment(), "evaluations": 3}
    has_bfloat16 = options.pop("has_bfloat16", True)
    with patch("coarsefine.executors.precision.has_bfloat16", lambda _: has_bfloat16):
        run = fit(model, train, (X[:9], Y[:9]), method=method, **shared | options)
    return {"weights": weights(model), "metrics": run.metrics, "summary": run.summary}


ALIKE = {
    **{name: {"coupling": name} for name in COUPLINGS},
    "progressive": {"method": {"progressive": cf.Progressive([2]), "delay": 2}},
    "filtered": {"coupling": "penalty", "method": {"downsample": 2, "alternations": 2}},
    "adamw": {
        "optimizer": "adamw",
        "clip": 0.1,
        "average": True,
        "method": {"progressive": cf.Progressive([2])},
    },
    "short batch": {"train": uncached((X, Y), batch_size=10), "batch_size": None},
    "channels last": {"tuning": cf.Tuning(layout="channels-last")},
    "bfloat16": {"dtype": torch.float32, "tuning": cf.Tuning(mixed_precision=True)},
}


def stopped(stages, coupling, folder, **options):
    with stop_after(lambda controller: controller.total_steps == 11):
        result(stages, coupling, out=folder, checkpoint_seconds=0, **options)


def moments_held(stages):
    """The most tensors for which this rank's optimizer had state, during the steps."""
    forward, counts = PipelineStage.forward, []
    PipelineStage.forward = lambda p, x: (
        counts.append(len(p._replica.optimizer.state)) or forward(p, x)
    )
    result(stages, method={"serial": 0.5})
    PipelineStage.forward = forward
    return max(counts)


def diverging():
    calls = iter(range(999))
    return lambda o, t: F.cross_entropy(o, t) * (np.nan if next(calls) > 14 else 1)


def everything(folder, stages):
    results = {name: result(stages, **options) for name, options in ALIKE.items()}
    for name in COUPLINGS[::2]:
        stopped(stages, name, folder / f"stopped {name}")
        options = {"out": folder / f"begun {name}", "resume": True, "seed": 5}
        results[f"resumed {name}"] = result(stages, name, **options)
    results["timed"] = result(stages, steps=None, seconds=1, out=folder / "timed")
    results["unlike"] = result(
        stages, has_bfloat16=distributed.world().is_leader, **ALIKE["bfloat16"]
    )
    results["moments"] = moments_held(stages)
    results["refusals"] = [
        refusal(lambda: result(stages + 1)),
        refusal(lambda: result(stages, out=folder / "timed")),
        refusal(
            lambda: result(stages, "penalty", tuning=cf.Tuning(cache_gb=0, cache_dir=__file__))
        ),
        refusal(lambda: result(stages, loss=diverging(), steps=40)),
    ]
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    out, count = Path(sys.argv[1]), int(os.environ["WORLD_SIZE"])
    torch.save(everything(out, count), out / f"{os.environ['RANK']}.pt")
