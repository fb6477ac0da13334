"""Randomness as a function of the seed and the position in the run.

Each step reseeds the global generators, so a checkpoint needs no generator state, and probing or
evaluating cannot change what training draws.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
    if (module := _accelerator_in_use()) is not None:
        module.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def generator_states() -> tuple[object, ...]:
    """Return a value that changes when anything draws from a global CPU generator."""
    _, key, position, *_ = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), bytes(key), position, random.getstate()  # type: ignore[arg-type]


@contextmanager
def generators_preserved() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    cpu, module = torch.get_rng_state(), _accelerator_in_use()
    device = None if module is None else module.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if module is not None:
            module.set_rng_state(device)


def _accelerator_in_use() -> Any:
    """Return the accelerator's module, such as `torch.cuda`, unless nothing has started it."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    has_started = getattr(module, "is_initialized", module.is_available)
    return module if has_started() else None
