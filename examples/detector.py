"""Trains a small detector, with torchvision's conventions, to find squares and discs."""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import coarsefine as cf  # coarsefine

EDGE, COUNT, STEPS = (64, 8, 4) if "--tiny" in sys.argv else (256, 256, 400)
STRIDE = 8


def picture():
    """Return an image with a few shapes, and their boxes and classes."""
    count = int(torch.randint(1, 5, ()))
    centres, radii = (
        EDGE * (0.15 + 0.7 * torch.rand(count, 2)),
        EDGE * (0.06 + 0.06 * torch.rand(count, 1)),
    )
    labels, image = torch.randint(2, (count,)), 0.2 * torch.rand(3, EDGE, EDGE)
    cells = torch.stack(torch.meshgrid([torch.arange(EDGE) + 0.5] * 2, indexing="xy"), -1)
    for centre, radius, label in zip(centres, radii, labels, strict=True):
        inside = (cells - centre).norm(2 if label else torch.inf, -1) < radius
        image[:, inside] = 0.4 + 0.6 * torch.rand(3, 1)
    return image, {"boxes": torch.cat([centres - radii, centres + radii], 1), "labels": labels}


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Detector(nn.Module):
    """Predicts a heat map of the objects' centres, and each cell's distances to a box's sides."""

    def __init__(self, classes: int, widths=(16, 32, 64, 96)) -> None:
        super().__init__()
        self.stem, width = block(3, widths[0] // 2, 2), widths[1]
        self.stages = nn.ModuleList(
            nn.Sequential(block(a, b, 2), block(b, b))
            for a, b in pairwise((widths[0] // 2, *widths))
        )
        self.laterals = nn.ModuleList(nn.Conv2d(n, width, 1) for n in widths[1:])
        self.head = nn.Sequential(block(width, width), nn.Conv2d(width, classes + 4, 1))
        nn.init.constant_(self.head[-1].bias[4:], -3)

    def forward(self, images, targets=None):
        maps = [self.stem(images if torch.is_tensor(images) else torch.stack(list(images)))]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        size = maps[2].shape[2:]
        merged = sum(
            F.interpolate(f(x), size) for f, x in zip(self.laterals, maps[2:], strict=True)
        )
        output = self.head(merged).float()
        rows, columns = (STRIDE * (torch.arange(n, device=output.device) + 0.5) for n in size)
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        reach = 2 * STRIDE * output[:, :4].clamp(max=5).exp().permute(0, 2, 3, 1)
        boxes = torch.cat([cells - reach[..., :2], cells + reach[..., 2:]], -1)
        if not self.training:
            return [detections(*one) for one in zip(output[:, 4:].sigmoid(), boxes, strict=True)]
        terms = [losses(cells, *one) for one in zip(output[:, 4:], boxes, targets, strict=True)]
        objects = max(1, sum(len(target["boxes"]) for target in targets))
        return {name: sum(one[name] for one in terms) / objects for name in terms[0]}


def losses(cells, logits, boxes, target):
    """A focal loss on the heat map, and one less the overlap of the boxes near each centre."""
    low, high = target["boxes"][:, None, None].split(2, -1)
    spread = ((high - low) / 8).clamp(min=STRIDE / 4)
    distance = ((cells - (low + high) / 2) / spread).square().sum(-1) / 2
    bumps = (distance.amin((1, 2), keepdim=True) - distance).exp()
    labels = target["labels"][:, None, None].expand_as(bumps)
    heat = torch.zeros_like(logits).scatter_reduce(0, labels, bumps, "amax")
    chance = logits.sigmoid()
    missed, false = (1 - chance) ** 2 * F.softplus(-logits), chance**2 * F.softplus(logits)
    centres = torch.where(heat == 1, missed, (1 - heat) ** 4 * false).sum()
    start, end = boxes.split(2, -1)
    shared = (end.minimum(high) - start.maximum(low)).clamp(min=0).prod(-1)
    overlap = shared / ((end - start).prod(-1) + (high - low).prod(-1) - shared)
    weights = bumps / bumps.sum((1, 2), keepdim=True)
    return {"centres": centres, "boxes": 3 * (weights * (1 - overlap)).sum()}


def detections(heat, boxes):
    peaks = heat * (heat == F.max_pool2d(heat, 3, 1, 1))
    scores, places = peaks.flatten().topk(min(60, peaks.numel()))
    cells = heat[0].numel()
    return {
        "boxes": boxes.flatten(0, 1)[places % cells],
        "scores": scores,
        "labels": places // cells,
    }


def step(model, batch):  # coarsefine
    terms = model(*batch)
    return {"loss": sum(terms.values()), **terms}  # coarsefine


if __name__ == "__main__":
    torch.manual_seed(0)
    train, val = ([picture() for _ in range(count)] for count in (COUNT, COUNT // 4))
    options = {
        "kinds": {"boxes": "boxes"},
        "augment": cf.Augment(),
        "resolution": "auto",
    }  # coarsefine
    run = cf.fit(Detector(2), train, val, step=step, steps=STEPS, **options)  # coarsefine
    print(f"Mean average precision {run.metrics['map_50']:.3f} after {run.seconds:.0f} s")
