"""How far coarse and fine gradients agree on noisy photos, for each kind of layer. Prints JSON.

python benchmarks/agreement.py PHOTOS
"""

import json
import sys
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F

import coarsefine as cf
from coarsefine import models
from coarsefine.config.reading import ReadOptions
from coarsefine.data.store import Store
from coarsefine.grids.level import Level
from coarsefine.grids.resample import resample
from coarsefine.grids.spacing import at_level
from coarsefine.io.loading import load

EDGE, NOISE, STEPS, SAMPLES = 128, 0.1, 100, 12
NETWORKS = {
    "ordinary": ("restoration-resnet", {"width": 16, "depth": 2}),
    "mesh-free, 1.5 cells": ("mesh-free", {}),
    "mesh-free, 4 cells": ("mesh-free", {"filter_width": 4}),
}


def gradient(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    with at_level((EDGE, EDGE), Level(tuple(x.shape[2:]))):
        loss = F.mse_loss(model(x), y)
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])


def measure(name: str, options: dict[str, float], seed: int) -> dict[str, float]:
    """After a short training, since the last layer starts at zero and hides the others."""
    torch.manual_seed(seed)
    model = models.build(
        name, {"dims": 2, "in_channels": 3, "outputs": 3, "scale": [1, 1]} | options
    )
    task = cf.Restoration("denoise", noise=NOISE, value_range=(-2, 2))
    how = {"method": cf.Windows(48), "steps": STEPS, "batch_size": 2, "lr": 3e-3, "seed": seed}
    run = cf.fit(model, photos, photos[:4], task=task, evaluations=1, progress=False, **how)
    y = photos[torch.randperm(len(photos))[:SAMPLES]]
    x = y + 4 * NOISE * torch.randn_like(y)
    fine = torch.stack(list(map(gradient, [model] * SAMPLES, x.split(1), y.split(1))))
    found = {"psnr": run.metrics["psnr"]}
    for rule in ("decimate", "mean"):
        halves = (resample(part, (EDGE // 2,) * 2, rule).split(1) for part in (x, y))
        coarse = torch.stack(list(map(gradient, [model] * SAMPLES, *halves)))
        found[f"{rule}: cosine"] = F.cosine_similarity(fine, coarse).median().item()
        found[f"{rule}: variance left"] = ((fine - coarse).var(0).sum() / fine.var(0).sum()).item()
    return found


clean = load(Path(sys.argv[1]), ReadOptions(task="denoise", patch=[EDGE]), Store()).val[1]
photos = torch.tensor(clean) / 255 * 4 - 2
runs = {label: [measure(*net, seed) for seed in range(3)] for label, net in NETWORKS.items()}
medians = {
    label: {key: median(run[key] for run in own) for key in own[0]} for label, own in runs.items()
}
print(json.dumps({"medians": medians, "runs": runs}, indent=2))
