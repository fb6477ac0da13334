"""Trains a diffusion model on images of discs. The step draws its own noise and times."""

import sys
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import coarsefine as cf  # coarsefine

EDGE, COUNT, STEPS = (16, 8, 4) if "--tiny" in sys.argv else (64, 1024, 600)


def discs(count: int) -> torch.Tensor:
    cells = torch.stack(torch.meshgrid([torch.linspace(0, 1, EDGE)] * 2, indexing="ij"))
    distances = (cells - torch.rand(count, 2, 1, 1)).norm(dim=1, keepdim=True)
    inside = torch.sigmoid(60 * (0.1 + 0.2 * torch.rand(count, 1, 1, 1) - distances))
    return 2 * torch.lerp(*torch.rand(2, count, 3, 1, 1), inside) - 1


class Denoiser(nn.Module):
    """A UNet that predicts the noise in an image, given the time from 0 to 1."""

    def __init__(self, widths=(16, 32, 64)) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, widths[0], 3, padding=1), nn.Conv2d(widths[0], 3, 1)
        pairs = list(pairwise(widths))
        self.down = nn.ModuleList(self.block(a, b) for a, b in pairs)
        self.up = nn.ModuleList(self.block(b, a) for a, b in reversed(pairs))
        self.times = nn.ModuleList(nn.Linear(16, a) for a, _ in pairs)
        self.mix = self.block(widths[0], widths[0])

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        waves = torch.cos(time[:, None] * torch.arange(1, 17, device=x.device))
        x, skips = self.first(x), []
        for block, of_time in zip(self.down, self.times, strict=True):
            skips.append(x := x + of_time(waves)[:, :, None, None])
            x = block(F.avg_pool2d(x, 2))
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = skip + F.interpolate(block(x), skip.shape[2:])
        return self.last(x + self.mix(x))


def step(model, images):  # coarsefine
    time, noise = torch.rand(len(images), device=images.device), torch.randn_like(images)
    angle = torch.pi / 2 * time[:, None, None, None]
    return F.mse_loss(model(angle.cos() * images + angle.sin() * noise, time), noise)


if __name__ == "__main__":
    torch.manual_seed(0)
    run = cf.fit(Denoiser(), discs(COUNT), discs(COUNT // 4), step=step, steps=STEPS)  # coarsefine
    print(f"Held-out error {run.metrics['loss']:.4f} after {run.seconds:.0f} s")
