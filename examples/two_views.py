"""Learns features with no labels, from a contrastive loss on two views of each image."""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import coarsefine as cf  # coarsefine

EDGE, COUNT, STEPS = (32, 16, 4) if "--tiny" in sys.argv else (128, 1024, 300)


def pictures(count: int) -> torch.Tensor:
    return F.interpolate(torch.rand(count, 3, 6, 6), EDGE, mode="bicubic")


def view(images: torch.Tensor) -> torch.Tensor:
    """Return a random crop of each image, in another brightness. It works on any grid."""
    zoom = 0.5 + 0.4 * torch.rand(len(images), 1, 1)
    shift = (1 - zoom) * (2 * torch.rand(len(images), 2, 1) - 1)
    cells = F.affine_grid(torch.cat([zoom * torch.eye(2), shift], 2), images.shape, False)
    crops = F.grid_sample(images, cells.to(images), align_corners=False)
    return crops * (0.6 + 0.8 * torch.rand_like(images[:, :1, :1, :1]))


torch.manual_seed(0)
layers = []
for inputs, outputs in pairwise((3, 16, 32, 64, 128)):
    layers += nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
encoder = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 64))


def step(model, images):  # coarsefine
    first, second = F.normalize(model(torch.cat([view(images), view(images)]))).chunk(2)
    scores, partners = first @ second.T / 0.1, torch.arange(len(images), device=images.device)
    matched = (scores.argmax(1) == partners).float().mean()
    return {"loss": F.cross_entropy(scores, partners), "accuracy": matched}  # coarsefine


run = cf.fit(encoder, pictures(COUNT), pictures(COUNT // 4), step=step, steps=STEPS)  # coarsefine
print(f"Accuracy {run.metrics['accuracy']:.3f} at matching views, after {run.seconds:.0f} s")
