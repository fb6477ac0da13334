"""How far coarse and fine gradients agree on noisy photos, for each kind of layer."""

from argparse import Namespace
from statistics import median

import torch
import torch.nn.functional as F

import coarsefine as cf
from benchmarks.internals import at_level, build_model, load_workload, resample
from benchmarks.run_setup import Setup

EDGE, NOISE, STEPS, SAMPLES = 128, 0.1, 100, 12
NETWORKS = {
    "ordinary": ("restoration-resnet", {"width": 16, "depth": 2}),
    "mesh-free, 1.5 cells": ("mesh-free", {}),
    "mesh-free, 4 cells": ("mesh-free", {"filter_width": 4}),
}


def gradient(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, edge: int) -> torch.Tensor:
    """Return the gradient on a sample whose full grid has this `edge`."""
    with at_level((edge, edge), cf.Level(tuple(x.shape[2:]))):
        loss = F.mse_loss(model(x), y)
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])


def measure(
    photos: torch.Tensor, name: str, options: dict[str, float], steps: int, seed: int
) -> dict[str, float]:
    """After a short training, since the last layer starts at zero and hides the others."""
    edge = photos.shape[-1]
    torch.manual_seed(seed)
    model = build_model(
        name, {"dims": 2, "in_channels": 3, "outputs": 3, "scale": [1, 1]} | options
    )
    task = cf.Restoration("denoise", noise=NOISE, value_range=(-2, 2))
    how = {
        "method": cf.Windows(edge * 3 // 8),
        "steps": steps,
        "batch_size": 2,
        "lr": 3e-3,
        "seed": seed,
    }
    run = cf.fit(model, photos, photos[:4], task=task, evaluations=1, progress=False, **how)
    y = photos[torch.randperm(len(photos))[:SAMPLES]]
    x = y + 4 * NOISE * torch.randn_like(y)

    def gradients(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        pairs = zip(x.split(1), y.split(1), strict=True)
        return torch.stack([gradient(model, *pair, edge) for pair in pairs])

    fine, found = gradients(x, y), {"psnr": run.metrics["psnr"]}
    for rule in ("decimate", "mean"):
        coarse = gradients(*(resample(part, (edge // 2,) * 2, rule) for part in (x, y)))
        found[f"{rule}: cosine"] = F.cosine_similarity(fine, coarse).median().item()
        found[f"{rule}: variance left"] = ((fine - coarse).var(0).sum() / fine.var(0).sum()).item()
    return found


def run(setup: Setup, args: Namespace) -> dict:
    edge, steps = setup.size((EDGE, STEPS), tiny=(32, 3))
    _, clean = load_workload(setup.dataset("photos"), task="denoise", patch=[edge]).data.val
    photos = torch.tensor(setup.size(clean[:], tiny=clean[:4])) / 255 * 4 - 2
    runs = {
        label: [measure(photos, *network, steps, seed) for seed in setup.seeds]
        for label, network in NETWORKS.items()
    }
    medians = {
        label: {key: median(one[key] for one in own) for key in own[0]}
        for label, own in runs.items()
    }
    return {"medians": medians, "runs": runs}
