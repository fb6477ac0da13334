"""What a module keeps beside its tensors, and gives through `get_extra_state`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

KEY = "_extra_state"
"""How such an entry's name ends in a `state_dict`."""


def extra_states(model: nn.Module) -> dict[str, Any]:
    """Return them by their names in the model's `state_dict`."""
    return {
        f"{name}.{KEY}".removeprefix("."): module.get_extra_state()
        for name, module in model.named_modules()
        if _has_extra_state(module)
    }


@contextmanager
def extra_state_preserved(model: nn.Module) -> Iterator[None]:
    saved = [
        (m, copy.deepcopy(m.get_extra_state())) for m in model.modules() if _has_extra_state(m)
    ]
    try:
        yield
    finally:
        for module, state in saved:
            module.set_extra_state(state)


def copy_extra_states(nested: Any) -> None:
    """In nested dicts and lists, replace each extra state with a copy of its own."""
    if isinstance(nested, list):
        for item in nested:
            copy_extra_states(item)
    for key in list(nested) if isinstance(nested, dict) else ():
        if str(key).endswith(KEY):
            nested[key] = copy.deepcopy(nested[key])
        else:
            copy_extra_states(nested[key])


def _has_extra_state(module: nn.Module) -> bool:
    kind = type(module)
    gives = kind.get_extra_state is not nn.Module.get_extra_state
    return gives and kind.set_extra_state is not nn.Module.set_extra_state
