"""A projection, not a measurement: CosmoFlow's boxes of 128³×4 on 16 to 64 GPUs."""

from argparse import Namespace

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.internals import MLPerfCosmoFlow
from benchmarks.run_setup import Setup

SAMPLES, CHANNELS, BATCH_SIZE, GPUS_PER_NODE = 262_144, 4, 64, 4
SHARES = {32: 1 / 3, 64: 1 / 3, 128: 1 / 3}
"""Of the steps, at each edge."""
FLOPS, LAUNCH_SECONDS = 30e12, 3e-3
"""What a GPU sustains on these convolutions in 16 bits, and the shortest step."""
LINK_BYTES, HOP_SECONDS = 12.5e9, 10e-6
"""A ring all-reduce of float32 gradients, which does not overlap with the backward pass."""
DISK_BYTES = 3e9
"""What a node reads in a second from its own disk, beside the steps."""


def cost(edge: int) -> tuple[float, int]:
    """Return a sample's floating-point operations in training, and the model's weights."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = MLPerfCosmoFlow(in_channels=CHANNELS, grid=[edge] * 3, outputs=4)
        model(torch.empty(1, CHANNELS, *[edge] * 3)).sum().backward()
    return counter.get_total_flops(), sum(p.numel() for p in model.parameters())


def sample_bytes(edge: int) -> int:
    """The boxes are int16. Their coarse levels are float32, since the counts are sparse."""
    return CHANNELS * edge**3 * (2 if edge == max(SHARES) else 4)


def step(gpus: int, edge: int, flops: float, weights: int) -> dict[str, float]:
    """Return the seconds of a step and of its parts."""
    computing = max(LAUNCH_SECONDS, flops * BATCH_SIZE / gpus / FLOPS)
    exchange = 2 * (gpus - 1) * (4 * weights / gpus / LINK_BYTES + HOP_SECONDS)
    reading = sample_bytes(edge) * BATCH_SIZE / gpus * GPUS_PER_NODE / DISK_BYTES
    parts = {"computing": computing, "exchange": exchange, "reading": reading}
    return parts | {"step": max(computing + exchange, reading)}


def run(setup: Setup, args: Namespace) -> dict:
    costs, found = {edge: cost(edge) for edge in SHARES}, {}
    for gpus in 16, 32, 64:
        steps = {edge: step(gpus, edge, *costs[edge]) for edge in SHARES}
        mean = sum(share * steps[edge]["step"] for edge, share in SHARES.items())
        found[gpus] = {"seconds": steps, "gain_at_equal_steps": steps[max(SHARES)]["step"] / mean}
    cache = {edge: SAMPLES * sample_bytes(edge) / 1e9 for edge in SHARES if edge < max(SHARES)}
    return {"gpus": found, "cache_gb_on_each_node": cache}
