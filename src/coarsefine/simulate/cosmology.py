"""Boxes of dark matter, moved by second-order Lagrangian perturbation theory."""

import math
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np
import torch
from torch import Tensor

from coarsefine.data.rows import Array
from coarsefine.simulate.linear import Cosmology

NAMES = ("Omega_m", "sigma_8", "n_s", "H_0")
CENTRE = np.array([0.30, 0.80, 0.96, 70.0])
SPREAD = 0.3
"""A parameter is its central value times 1 + SPREAD u, and u in [-1, 1] is the target."""
REDSHIFTS = (0.0, 0.5, 1.5, 3.0)
PARTICLES = 2
"""The number of particles along each edge of a cell."""


def physical(units: Array) -> Array:
    """Return the parameters that targets in [-1, 1] stand for."""
    return CENTRE * (1 + SPREAD * units)


def samples(count: int, edge: int, box: float, seed: int) -> Iterator[tuple[Array, Array]]:
    """Yield counts of (edge, edge, edge, redshifts) with their targets, each from its own seed."""
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        units = rng.uniform(-1, 1, len(NAMES))
        omega_m, sigma_8, n_s, hubble = physical(units)
        counts = universe(Cosmology(omega_m, sigma_8, n_s, hubble / 100), edge, box, rng)
        yield np.rint(counts).clip(max=2**15 - 1).astype(np.int16), units.astype(np.float32)


def universe(cosmology: Cosmology, edge: int, box: float, rng: np.random.Generator) -> Array:
    """Return the number of particles in each cell of a periodic box, at each redshift."""
    size = PARTICLES * edge
    first, second = displacements(linear_field(cosmology, size, box, rng), box)
    line = (torch.arange(size) + 0.5) / PARTICLES
    lattice = torch.stack(torch.meshgrid(line, line, line, indexing="ij"))
    snapshots = []
    for redshift in REDSHIFTS:
        growth = cosmology.growth(redshift)
        second_growth = -3 / 7 * growth**2 * cosmology.matter_fraction(redshift) ** (-1 / 143)
        moved = lattice + (growth * edge / box) * first + (second_growth * edge / box) * second
        snapshots.append(deposit(moved.flatten(1), edge))
    return torch.stack(snapshots, -1).numpy()


def linear_field(cosmology: Cosmology, size: int, box: float, rng: np.random.Generator) -> Tensor:
    """Return the Fourier modes of a Gaussian density contrast with today's linear spectrum."""
    # |k|² takes few values on a grid, so the spectrum is computed once for each.
    squares = sum(n.long().square() for n in _wavenumbers(size, 2 * math.pi))
    k = 2 * math.pi / box * np.sqrt(np.arange(1, 3 * (size // 2) ** 2 + 1))
    amplitudes = np.concatenate([[0], np.sqrt(cosmology.power(k) * (size / box) ** 3)])
    noise = torch.from_numpy(rng.standard_normal((size,) * 3, np.float32))
    return torch.fft.rfftn(noise) * torch.from_numpy(amplitudes).float()[squares]


def displacements(contrast: Tensor, box: float) -> tuple[Tensor, Tensor]:
    """Return the first-order field, whose divergence is -δ, and the second-order one."""
    size = len(contrast)
    k = _wavenumbers(size, box)
    inverse = 1 / (k[0].square() + k[1].square() + k[2].square())
    inverse[0, 0, 0] = 0

    def field(modes: Tensor) -> Tensor:
        return torch.fft.irfftn(modes, (size,) * 3)

    potential = contrast * inverse
    stretch = [field(potential * along.square()) for along in k]
    source = sum(
        stretch[i] * stretch[j] - field(potential * (k[i] * k[j])).square()
        for i, j in combinations(range(3), 2)
    )
    second = -torch.fft.rfftn(source) * inverse
    first, second = (torch.stack([field(p * (1j * x)) for x in k]) for p in (potential, second))
    return first, second


def deposit(positions: Tensor, edge: int) -> Tensor:
    """Share each particle among the eight nearest cells. Positions are (3, n), in cells."""
    below = (positions - 0.5).floor()
    upper = positions - 0.5 - below
    x, y, z = below.remainder(edge).long()
    corner = (x * edge + y) * edge + z
    weights = (1 - upper, upper)
    counts = torch.zeros((edge,) * 3)
    for i, j, k in product((0, 1), repeat=3):
        share = weights[i][0] * weights[j][1] * weights[k][2]
        counts += corner.bincount(share, edge**3).view_as(counts).roll((i, j, k), (0, 1, 2))
    return counts


def _wavenumbers(size: int, box: float) -> list[Tensor]:
    whole = torch.fft.fftfreq(size, 1 / size).round() * (2 * math.pi / box)
    return [whole[:, None, None], whole[None, :, None], whole[None, None, : size // 2 + 1].abs()]
