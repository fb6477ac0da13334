"""Randomness as a function of the seed and the position in the run.

Each step reseeds the global generators, so a checkpoint needs no generator state, and probing or
evaluating cannot change what training draws.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, *labels: object) -> int:
    """Return an unrelated 32-bit seed for each set of labels.

    The labels are part of the stored format: a changed one changes how a stored run goes on.
    """
    text = "/".join(str(part) for part in (seed, *labels))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest())


def reseed(seed: int, *labels: object) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    value = derive_seed(seed, *labels)
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)
    np.random.seed(value)
    random.seed(value)


def generator_states() -> tuple[object, ...]:
    """Return a value that changes when anything draws from a global CPU generator."""
    _, key, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), bytes(key), position, random.getstate()  # type: ignore[arg-type]


@contextmanager
def generators_preserved() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices, device_type="cuda"):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
