"""The schedules that the ablation compares on each workload."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.ablation.schedules import Part

FACTORS = (4, 8 / 3, 2, 8 / 5, 4 / 3, 1)
SHARES = (0.08, 0.24, 0.31, 0.20, 0.12, 0.05)
FINE_SHARES = (0.04, 0.12, 0.20, 0.24, 0.22, 0.18)
ROUNDS = 8
"""How often mixed sizes go through the ladder."""
WEAK_FIRST, SKIPPING = "Weak augmentation first", "Skipping learned samples"
"""These two train on the plain ladder, with a hook."""


class Subject(NamedTuple):
    ordinary: Part
    ordinary_steps: int
    """The budget, in ordinary steps."""
    seeds: tuple[int, ...]
    variants: dict[str, list[Part]]


def on_grids(
    batch_size: int, ordinary_steps: int, early_layers: int, left_out: Sequence[str] = ()
) -> Subject:
    """Return changes to a ladder of six grids. The `early_layers` do about half of the work."""
    ladder, finer = (
        [Part(factor, share, batch_size) for factor, share in zip(FACTORS, shares, strict=True)]
        for shares in (SHARES, FINE_SHARES)
    )
    full = Part(1, 1, batch_size)
    variants = {
        "Full resolution": [full],
        "The ladder": ladder,
        "More time at the finer levels": finer,
        "That, with early layers frozen at the end": frozen_from(4, finer, early_layers),
        "That, with windows in place of grids": [
            part._replace(factor=1, window=part.factor) for part in finer
        ],
        "Larger batch and rate on coarse levels": [
            part._replace(batch_size=2 * batch_size, lr_factor=1.4) if part.factor >= 2 else part
            for part in ladder
        ],
        # Each level has its cells as a window of a finer grid.
        "Zoomed crops": [
            part._replace(factor=math.sqrt(part.factor), window=math.sqrt(part.factor))
            for part in ladder
        ],
        "Mixed sizes": ladder * ROUNDS,
        WEAK_FIRST: ladder,
        SKIPPING: ladder,
    }
    kept = {name: parts for name, parts in variants.items() if name not in left_out}
    return Subject(full, ordinary_steps, (0,), kept)


def frozen_from(first: int, parts: list[Part], layers: int) -> list[Part]:
    return [*parts[:first], *(part._replace(frozen=layers) for part in parts[first:])]


def windows(shorter: float, share: float, batch_size: int) -> Part:
    return Part(1, share, batch_size, window=shorter)


GROWING = [windows(4, 0.4, 64), windows(2, 0.3, 32), windows(1, 0.3, 32)]
SUBJECTS = {
    "imagenette": on_grids(32, 1000, early_layers=3),
    "solar": on_grids(32, 200, early_layers=4),
    "camvid": on_grids(2, 300, early_layers=4, left_out=[SKIPPING]),
    "ecg": Subject(
        windows(1, 1, 32),
        150,
        (10, 11, 12),
        {
            "Whole signals": [windows(1, 1, 32)],
            "A quarter, a half, then whole": GROWING,
            "Starting at an eighth": [
                windows(8, 0.3, 64),
                windows(4, 0.4, 64),
                windows(1, 0.3, 32),
            ],
            "More time on windows": [windows(4, 0.6, 64), windows(2, 0.3, 32), windows(1, 0.1, 32)],
            "Twice the batch": [p._replace(batch_size=2 * p.batch_size) for p in GROWING],
            "Half the batch": [p._replace(batch_size=p.batch_size // 2) for p in GROWING],
            "Half the learning rate": [p._replace(lr_factor=0.5) for p in GROWING],
            "Early layers frozen at the end": frozen_from(1, GROWING, 5),
        },
    ),
    "denoise": Subject(
        windows(4, 1, 8),
        1100,
        (10, 11, 12),
        {
            "8 windows of 32 px (`auto`)": [windows(4, 1, 8)],
            "Windows that grow from 16 px": [
                windows(8, 0.5, 8),
                windows(16 / 3, 0.3, 8),
                windows(4, 0.2, 8),
            ],
            "16 windows of 20 px": [windows(6.4, 1, 16)],
            "A batch that grows from 4 to 16": [
                windows(4, 0.3, 4),
                windows(4, 0.4, 8),
                windows(4, 0.3, 16),
            ],
            "Many small windows first": [windows(8, 0.5, 24), windows(4, 0.5, 8)],
        },
    ),
}
