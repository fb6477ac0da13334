"""A method of your own: half of the edge for most of the budget, and then full resolution."""

import sys

import torch
from torch import nn

import coarsefine as cf

EDGE, STEPS = (16, 4) if "--tiny" in sys.argv else (64, 200)


class Halves:  # coarsefine
    def plan(self, probe) -> cf.Plan:  # coarsefine
        half = probe.nearest([edge // 2 for edge in probe.full.grid])  # coarsefine
        return cf.Plan([cf.Stage(half, 0.8, 32), cf.Stage(probe.full, 0.2, 16)])  # coarsefine


labels = torch.arange(128) % 2
images = torch.randn(128, 1, EDGE, EDGE) + labels.view(-1, 1, 1, 1)
body = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
model = nn.Sequential(*body, nn.Flatten(), nn.Linear(8, 2))

run = cf.fit(model, (images, labels), method=Halves(), steps=STEPS)  # coarsefine
print(f"Accuracy {run.metrics['accuracy']:.3f} on {[s['grid'] for s in run.summary['stages']]}")
