"""A step of `fit` on two ranks against torch's DDP, for a ResNet of 25 million weights.

Both have the same model, batch, memory format and fused AdamW, and take turns.
"""

import time
from argparse import Namespace
from statistics import median

import torch
from torch import Tensor, nn

import coarsefine as cf
from benchmarks.internals import ResNet, cpu_name
from benchmarks.parallel.torch_loops import WARM_UPS, ddp
from benchmarks.run_setup import Setup

TUNING = cf.Tuning(layout="channels-last", mixed_precision=False, compile=False)


def ours(model: nn.Module, x: Tensor, y: Tensor, steps: int) -> float:
    """Return the mean time from one update to the next, with all that the loop does between."""
    ends = []

    def optimizer(parameters: list[Tensor]) -> torch.optim.Optimizer:
        adamw = torch.optim.AdamW(parameters, fused=True)
        adamw.register_step_post_hook(lambda *_: ends.append(time.perf_counter()))
        return adamw

    options = {"method": "plain", "device": "cpu", "evaluations": 1, "progress": False}
    options |= {"steps": WARM_UPS + steps, "batch_size": len(x), "optimizer": optimizer}
    cf.fit(model, (x, y), tuning=TUNING, **options)
    return (ends[-1] - ends[-1 - steps]) / steps


def run(setup: Setup, args: Namespace) -> dict:
    def make_model() -> nn.Module:
        widths = setup.size([64, 128, 256, 512, 1280], tiny=[8, 16])
        return ResNet(2, 3, [10], widths, stem_stride=1).to(memory_format=torch.channels_last)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    size, steps = setup.size(32, tiny=4), setup.size(15, tiny=2)
    x = torch.randn(size, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    y, seconds = torch.arange(size) % 10, {"coarsefine": [], "ddp": []}
    for _ in setup.seeds:
        for name, step_seconds in ("coarsefine", ours), ("ddp", ddp):
            seconds[name].append(step_seconds(make_model(), x, y, steps))
    return {
        "cpu": cpu_name(),
        "weights": sum(parameter.numel() for parameter in make_model().parameters()),
        "step_seconds": seconds,
        "time_over_ddp": median(seconds["coarsefine"]) / median(seconds["ddp"]),
    }
