"""A model's `state_dict` as runs store it: under the plain model's names, whatever wraps it."""

import copy
import inspect
from contextlib import suppress

from torch import Tensor, nn

from coarsefine.runtime.serialization import filled
from coarsefine.surgery.state import State, cpu_copy
from coarsefine.surgery.wrappers import unwrapped


def state_of(model: nn.Module) -> State:
    """Return the model's state. The tensors are the model's own, and other entries are copies."""
    with unwrapped(model) as plain:
        state = dict(plain.state_dict())
    for name, value in state.items():
        if not isinstance(value, Tensor):
            with suppress(Exception):  # What cannot be copied, such as an open file, is shared.
                state[name] = copy.deepcopy(value)
    return state


def copy_of_state(model: nn.Module) -> State:
    """Return the model's state in CPU memory, where later steps cannot change it."""
    return cpu_copy(state_of(model))


def load_state(model: nn.Module, state: State, strict: bool = True) -> None:
    """Give the model a state from `state_of`, which may have been through a file.

    If `strict`, it must have all of the model's tensors, and nothing that the model does not know.
    """
    with unwrapped(model) as plain:
        whole = plain.state_dict()  # It carries the layers' version numbers.
        own = dict(whole)
        missing = [name for name in own if name not in state and isinstance(own[name], Tensor)]
        if strict and missing:
            raise ValueError(f"there is no value for {', '.join(missing[:6])}")
        whole.update(filled(state, own))
        # torch's strictness would refuse what a submodule's `state_dict` has added for information.
        takes = inspect.signature(plain.load_state_dict).parameters
        is_lenient = "strict" in takes or any(p.kind is p.VAR_KEYWORD for p in takes.values())
        result = plain.load_state_dict(whole, **({"strict": False} if is_lenient else {}))
    unknown = [name for name in getattr(result, "unexpected_keys", ()) if name not in own]
    if strict and unknown:
        raise ValueError(f"the model has no {', '.join(unknown[:6])}")
