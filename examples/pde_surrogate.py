"""Learns the solution of u - a ∇²u = f on a periodic square, from the field f and the number a."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import coarsefine as cf  # coarsefine

EDGE, COUNT, STEPS = (16, 8, 4) if "--tiny" in sys.argv else (64, 512, 600)


def problems(count: int):
    """Return smooth random sources with their parameters, and the exact solutions."""
    waves = 2 * torch.pi * torch.fft.fftfreq(EDGE)
    squares = waves[:, None] ** 2 + waves**2
    spectra = torch.fft.fft2(torch.randn(count, 1, EDGE, EDGE)) * 12 * torch.exp(-12 * squares)
    a = 1 + 7 * torch.rand(count, 1)
    solutions = torch.fft.ifft2(spectra / (1 + a[:, :, None, None] * squares)).real
    return (torch.fft.ifft2(spectra).real, a), solutions


class Surrogate(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.lift, self.project = nn.Conv2d(1, width, 1), nn.Conv2d(width, 1, 1)
        self.gains = nn.Linear(1, width)
        self.layers = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1, padding_mode="circular") for _ in range(4)
        )

    def forward(self, source: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        x = self.lift(source)
        for layer in self.layers:
            x = x + F.gelu(layer(x)) * self.gains(a / 8)[:, :, None, None]
        return self.project(x)


def loss(u, solutions, batch):  # coarsefine
    (source, a), spacing = batch.inputs, batch.spacing  # coarsefine
    second = [(u.roll(1, n) - 2 * u + u.roll(-1, n)) / h**2 for n, h in enumerate(spacing, 2)]
    residual = u - a[:, :, None, None] * sum(second) - source
    return F.mse_loss(u, solutions) + 0.1 * residual.square().mean()


torch.manual_seed(0)
train, val = problems(COUNT), problems(COUNT // 4)
run = cf.fit(Surrogate(), train, val, loss=loss, periodic=True, steps=STEPS)  # coarsefine
print(f"Relative squared error {run.metrics['mse'] / val[1].var():.4f} after {run.seconds:.0f} s")
