"""A Hodgkin-Huxley cell of four compartments in a row, under one noisy current.

Units are mV, ms, mS/cm² and µA/cm², with a capacitance of 1 µF/cm².
"""

import math
from collections.abc import Iterator

import numpy as np

from coarsefine.data.rows import Array

COMPARTMENTS = ("axon", "soma", "near", "far")
SOMA = 1
NAMES = (
    *(f"g_{channel}_{place}" for channel in ("Na", "K", "leak") for place in COMPARTMENTS),
    *("g_axon_soma", "g_soma_near", "g_near_far"),
)
CENTRE = np.array([200, 140, 110, 90, 40, 36, 30, 26, 0.3, 0.3, 0.3, 0.3, 1.0, 0.8, 0.6])
SPREAD = 1.5
"""A conductance is its central value times SPREAD^u, and u in [-1, 1] is the target."""
SODIUM, POTASSIUM, LEAK, REST = 50.0, -77.0, -54.3, -65.0
SPEED = 3.0
"""The gates' rates at 16.3 °C over those at 6.3 °C. A spike then lasts about 0.75 ms."""
BINS = 1600
SAMPLING_RATE = 8000.0
"""In Hz, as in the published data set."""
LONGEST_STEP = 0.025
BATCH = 2048
HELD_OUT = 0.1


def physical(units: Array) -> Array:
    """Return the conductances that targets in [-1, 1] stand for."""
    return CENTRE * SPREAD**units


def stimulus(sampling_rate: float = SAMPLING_RATE) -> Array:
    """Return the soma's current in each bin: a slow sine, plus noise correlated over 3 ms."""
    noise, bin_width = np.random.default_rng(0).standard_normal(BINS), 1000 / sampling_rate
    memory = np.exp(-bin_width / 3)
    for number in range(1, BINS):
        noise[number] = memory * noise[number - 1] + np.sqrt(1 - memory**2) * noise[number]
    return 4 + 12 * np.sin(2 * np.pi * np.arange(BINS) * bin_width / 130) + 14 * noise


def split_sizes(count: int) -> dict[str, int]:
    held = max(1, round(HELD_OUT * count))
    return {"train": count - 2 * held, "val": held, "test": held}


def samples(
    count: int, noise: float, seed: int, sampling_rate: float
) -> Iterator[tuple[Array, Array]]:
    """Yield traces of (bins, probes), standardised by the central cell's, with their targets.

    They come split by split. Each has a seed of its own, so none is in two splits of any two sets.
    """
    sizes = split_sizes(count).values()
    seeds = [[seed, split, n] for split, size in enumerate(sizes) for n in range(size)]
    current = stimulus(sampling_rate)
    central = voltages(CENTRE[None], current, sampling_rate)[0]
    for start in range(0, count, BATCH):
        rngs = [np.random.default_rng(sample_seed) for sample_seed in seeds[start : start + BATCH]]
        units = np.array([rng.uniform(-1, 1, len(NAMES)) for rng in rngs])
        traces = voltages(physical(units), current, sampling_rate)
        for rng, trace, target in zip(rngs, traces, units, strict=True):
            measured = trace + noise * rng.standard_normal(trace.shape)
            frames = (measured - central.mean(0)) / central.std(0)
            yield frames.astype(np.float32), target.astype(np.float32)


def voltages(
    conductances: Array,
    current: Array,
    sampling_rate: float = SAMPLING_RATE,
    longest_step: float = LONGEST_STEP,
) -> Array:
    """Return each cell's voltage at the end of each bin, as (cells, bins, compartments).

    Gates and voltages advance in turn, half a step apart, which is second order in time: the gates
    exactly at a fixed voltage, and the voltages by Crank-Nicolson at fixed gates.
    """
    bin_width = 1000 / sampling_rate
    steps_per_bin = math.ceil(bin_width / longest_step)
    dt = bin_width / steps_per_bin
    sodium, potassium, leak, axial = np.split(np.ascontiguousarray(conductances.T), [4, 8, 12])
    coupled = np.pad(axial, ((1, 0), (0, 0))) + np.pad(axial, ((0, 1), (0, 0)))
    v = np.full(sodium.shape, REST)
    gates = [opening / (opening + closing) for opening, closing in _rates(v)]
    traces = np.empty((len(conductances), len(current), len(COMPARTMENTS)), np.float32)
    for number, injected in enumerate(current):
        for _ in range(steps_per_bin):
            m, h, n = gates
            g_sodium, g_potassium = sodium * m * m * m * h, potassium * np.square(n * n)
            driving = 2 / dt * v + g_sodium * SODIUM + g_potassium * POTASSIUM + leak * LEAK
            driving[SOMA] += injected
            diagonal = 2 / dt + g_sodium + g_potassium + leak + coupled
            v = 2 * _solve_tridiagonal(diagonal, axial, driving) - v
            for gate, (opening, closing) in zip(gates, _rates(v), strict=True):
                total = opening + closing
                gate += (gate - opening / total) * (np.exp(-dt * SPEED * total) - 1)
        traces[:, number] = v.T
    return traces


def _rates(v: Array) -> list[tuple[Array, Array]]:
    """Return the opening and closing rates of the gates m, h and n."""
    return [
        (_ramp((v + 40) / 10), 4 * np.exp((v + 65) / -18)),
        (0.07 * np.exp((v + 65) / -20), 1 / (1 + np.exp((v + 35) / -10))),
        (0.1 * _ramp((v + 55) / 10), 0.125 * np.exp((v + 65) / -80)),
    ]


def _ramp(x: Array) -> Array:
    """Return x / (1 - exp(-x)), which is 1 at 0."""
    x = np.where(np.abs(x) < 1e-7, 1e-7, x)
    return x / (1 - np.exp(-x))


def _solve_tridiagonal(diagonal: Array, off_diagonal: Array, right: Array) -> Array:
    """Solve a system for each cell, in place. Its matrix has minus `off_diagonal` on both sides."""
    for row in range(1, len(diagonal)):
        ratio = off_diagonal[row - 1] / diagonal[row - 1]
        diagonal[row] -= ratio * off_diagonal[row - 1]
        right[row] += ratio * right[row - 1]
    right[-1] /= diagonal[-1]
    for row in reversed(range(len(diagonal) - 1)):
        right[row] = (right[row] + off_diagonal[row] * right[row + 1]) / diagonal[row]
    return right
