"""`auto` against `plain` on Darcy flow, in equal time and both on their defaults. Prints JSON.

python benchmarks/darcy.py [SECONDS] [SEEDS]

The pressure solves -∇·(a∇u) = 1 on the unit square and is zero on its border. The permeability a is
3 or 12, by the sign of a smooth random field, as in Li et al. (2021).
"""

import json
import sys

import torch
import torch.nn.functional as F

import coarsefine as cf
from coarsefine.models.unet import UNet

EDGE = 64


def flows(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return standardised permeabilities, and pressures from conjugate gradients."""
    torch.manual_seed(seed)
    waves = torch.pi * torch.fft.fftfreq(2 * EDGE, 1 / (2 * EDGE))
    spectrum = 1 / (waves[:, None] ** 2 + waves**2 + 9)
    spectrum[0, 0] = 0
    noise = torch.fft.fft2(torch.randn(count, 1, 2 * EDGE, 2 * EDGE))
    signs = torch.fft.ifft2(noise * spectrum).real[..., :EDGE, :EDGE].sign()
    a = F.pad(7.5 + 4.5 * signs, (1, 1, 1, 1), "replicate")
    down, across = (
        (a[..., 1:, 1:-1] + a[..., :-1, 1:-1]) / 2,
        (a[..., 1:-1, 1:] + a[..., 1:-1, :-1]) / 2,
    )

    def apply(u: torch.Tensor) -> torch.Tensor:
        rows = (down * F.pad(u, (0, 0, 1, 1)).diff(dim=2)).diff(dim=2)
        return -(EDGE**2) * (rows + (across * F.pad(u, (1, 1)).diff(dim=3)).diff(dim=3))

    def dot(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (x * y).sum((2, 3), keepdim=True)

    u, residual = torch.zeros_like(signs), torch.ones_like(signs)
    direction, size = residual.clone(), dot(residual, residual)
    for _ in range(3 * EDGE):
        applied = apply(direction)
        step = size / dot(direction, applied)
        u, residual = u + step * direction, residual - step * applied
        before, size = size, dot(residual, residual)
        direction = residual + size / before * direction
    return signs, 200 * u


def joined(parts: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.cat, zip(*parts, strict=True)))


seconds, seeds = (float(x) for x in [*sys.argv[1:], *("30", "3")[len(sys.argv) - 1 :]])
torch.set_num_threads(1)
train, val = (joined([flows(16, n) for n in numbers]) for numbers in (range(32), range(32, 40)))
found = {"plain": [], "auto": []}
for seed in range(int(seeds)):
    for method, errors in found.items():
        torch.manual_seed(seed)
        model = UNet(dims=2, in_channels=1, outputs=1, widths=[16, 32, 64, 128], scale=[1, 1])
        run = cf.fit(model, train, val, method=method, seconds=seconds, seed=seed, evaluations=1)
        errors.append(round((run.metrics["mse"] / val[1].square().mean().item()) ** 0.5, 4))
print(json.dumps({"seconds": seconds, "relative_error": found}, indent=2))
