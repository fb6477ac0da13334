"""Darcy flow, as in Li et al. (2021), for the benchmarks of smooth fields.

The pressure solves -∇·(a∇u) = 1 on the unit square and is zero on its border. The permeability a is
3 or 12, by the sign of a smooth random field.
"""

import torch
import torch.nn.functional as F

Pair = tuple[torch.Tensor, torch.Tensor]
AT_ONCE = 16


def flows(edge: int, tiny: bool = False) -> tuple[Pair, Pair]:
    """Return 512 flows for training and 128 for validation, or if `tiny` 16 of each."""

    def joined(seeds: range) -> Pair:
        inputs, targets = zip(*(_solved(AT_ONCE, edge, seed) for seed in seeds), strict=True)
        return torch.cat(inputs), torch.cat(targets)

    if tiny:
        return joined(range(1)), joined(range(1, 2))
    return joined(range(32)), joined(range(32, 40))


def relative_error(mse: float, targets: torch.Tensor) -> float:
    return round((mse / targets.square().mean().item()) ** 0.5, 4)


def _solved(count: int, edge: int, seed: int) -> Pair:
    """Return standardised permeabilities, and pressures from conjugate gradients."""
    torch.manual_seed(seed)
    waves = torch.pi * torch.fft.fftfreq(2 * edge, 1 / (2 * edge))
    spectrum = 1 / (waves[:, None] ** 2 + waves**2 + 9)
    spectrum[0, 0] = 0
    noise = torch.fft.fft2(torch.randn(count, 1, 2 * edge, 2 * edge))
    signs = torch.fft.ifft2(noise * spectrum).real[..., :edge, :edge].sign()
    a = F.pad(7.5 + 4.5 * signs, (1, 1, 1, 1), "replicate")
    down, across = (
        (a[..., 1:, 1:-1] + a[..., :-1, 1:-1]) / 2,
        (a[..., 1:-1, 1:] + a[..., 1:-1, :-1]) / 2,
    )

    def apply(u: torch.Tensor) -> torch.Tensor:
        rows = (down * F.pad(u, (0, 0, 1, 1)).diff(dim=2)).diff(dim=2)
        return -(edge**2) * (rows + (across * F.pad(u, (1, 1)).diff(dim=3)).diff(dim=3))

    def dot(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (x * y).sum((2, 3), keepdim=True)

    u, residual = torch.zeros_like(signs), torch.ones_like(signs)
    direction, size = residual.clone(), dot(residual, residual)
    for _ in range(3 * edge):
        applied = apply(direction)
        step = size / dot(direction, applied)
        u, residual = u + step * direction, residual - step * applied
        before, size = size, dot(residual, residual)
        direction = residual + size / before * direction
    return signs, 200 * u
