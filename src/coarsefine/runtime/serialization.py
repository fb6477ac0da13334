"""Saving any state so that it can be read without running code.

`torch.load(weights_only=True)` reads only tensors and some of Python's types. Other values, such as
NumPy's, are written in terms of those. Code is never written: a function or an object is read as a
`Placeholder`, which `filled` completes from the state of the model or optimizer that loads it.
"""

import copy
import inspect
import io
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError

KIND = "__coarsefine__"
"""The key that marks a dict as the encoding of another value."""
SCALARS = type(None), bool, int, float, complex, str, torch.Size, torch.dtype, torch.device
DICTS, SEQUENCES = (dict, OrderedDict, Counter), (list, tuple)


@dataclass(frozen=True)
class Placeholder:
    """What is stored of a value that only the user's code can make."""

    name: str
    """The name of its type."""
    contents: Any = None
    """An object's attributes, a container's items or a module's state. A function has none."""
    text: str | None = None
    """The `repr` of a constant, such as a member of an enum."""


class UnstorableError(CoarsefineError):
    """A value cannot be stored, or cannot be restored from what was."""


DECODERS: dict[str, Callable[..., Any]] = {
    "array": lambda cells, dtype, shape: np.frombuffer(cells, dtype).reshape(shape).copy(),
    "number": lambda array: array[()],
    "bytes": lambda cells: cells.numpy().tobytes(),
    "bytearray": bytearray,
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
    "range": range,
    "slice": slice,
    "path": Path,
    "dict": dict,
    "placeholder": Placeholder,
}


def save(state: Any, file: IO[bytes]) -> None:
    torch.save(_encoded(state, ()), file)


def load(file: Path | IO[bytes], mmap: bool = False) -> Any:
    """Return what `save` wrote, on the CPU. It may hold placeholders."""
    with torch.sparse.check_sparse_tensor_invariants(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Validating sparse tensor invariants")
        return _decoded(torch.load(file, "cpu", weights_only=True, mmap=mmap))


def round_trip(state: Any) -> Any:
    """Return `state` as it would be read from a file."""
    save(state, buffer := io.BytesIO())
    buffer.seek(0)
    return load(buffer)


def filled(stored: Any, own: Any) -> Any:
    """Return `stored` with each placeholder replaced by the value at the same place in `own`.

    An object of `own` is given its stored attributes in place, since others may refer to it.
    """
    if type(stored) in DICTS:
        known = own if isinstance(own, dict) else {}
        return type(stored)({key: filled(item, known.get(key)) for key, item in stored.items()})
    if type(stored) in SEQUENCES:
        items = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        return type(stored)(filled(item, items.get(n)) for n, item in enumerate(stored))
    if isinstance(stored, Tensor) and type(own) is nn.Parameter and own.shape == stored.shape:
        own.data.copy_(stored)
        return own
    if not isinstance(stored, Placeholder):
        return stored
    is_code = stored.contents is None and stored.text is None
    is_alike = is_code or type(own).__name__ == stored.name
    if own is None or not is_alike or stored.text not in (None, repr(own)):
        raise UnstorableError(
            f"it holds {stored.text or f'a {stored.name}'}, which a new instance lacks and a file "
            "cannot make"
        )
    if isinstance(own, nn.Module) and not is_code:
        own.load_state_dict(filled(stored.contents, own.state_dict()))
    elif isinstance(own, dict | list) and not is_code:
        contents = filled(stored.contents, own)
        own.clear()
        (own.update if isinstance(own, dict) else own.extend)(contents)
    elif isinstance(own, tuple) and not is_code:
        return getattr(own, "_make", type(own))(filled(stored.contents, own))
    elif stored.contents is not None:
        vars(own).update(filled(stored.contents, vars(own)))
    return own


def _encoded(value: Any, parents: tuple[int, ...]) -> Any:
    """Return `value` in types that torch reads safely. `parents` identify what contains it."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor) if kind is not Tensor else value.detach()
    inner = partial(_encoded, parents=(*parents, id(value)))

    def marked(name: str, *arguments: Any) -> dict[str, Any]:
        return {KIND: name, "arguments": [inner(argument) for argument in arguments]}

    if id(value) in parents:
        return marked("placeholder", kind.__name__)
    if kind in SEQUENCES:
        return kind(map(inner, value))
    if kind in DICTS and all(type(key) in SCALARS for key in value):
        return kind({key: inner(item) for key, item in value.items()})
    if kind in DICTS and all(isinstance(key, (*SCALARS, tuple, np.generic)) for key in value):
        return marked("dict", list(value.items()))
    if kind is np.ndarray and value.dtype.kind not in "OV":
        return marked("array", value.tobytes(), value.dtype.str, value.shape)
    if isinstance(value, np.generic):
        return marked("number", np.asarray(value))
    if kind is bytes:
        return marked("bytes", torch.tensor(np.frombuffer(value, np.uint8)))
    if kind is bytearray:
        return marked("bytearray", bytes(value))
    if kind in (set, frozenset):
        return marked(kind.__name__, list(value))
    if kind is deque:
        return marked("deque", list(value), value.maxlen)
    if kind in (range, slice):
        return marked(kind.__name__, value.start, value.stop, value.step)
    if isinstance(value, Path):
        return marked("path", str(value))
    found = value if kind is Placeholder else _placeholder(value)
    return marked("placeholder", found.name, found.contents, found.text)


def _placeholder(value: Any) -> Placeholder:
    kind: Any = type(value)
    name = kind.__name__
    if inspect.isroutine(value) or isinstance(value, type | partial | torch.optim.Optimizer):
        return Placeholder(name)
    if isinstance(value, nn.Module):
        return Placeholder(name, value.state_dict())
    if isinstance(value, dict) and kind not in DICTS:
        return Placeholder(name, dict(value))
    if isinstance(value, list | tuple):
        return Placeholder(name, list(value))
    is_ordinary = kind.__reduce__ is object.__reduce__ and kind.__new__ is object.__new__
    if is_ordinary and hasattr(value, "__dict__") and not getattr(kind, "__slots__", ()):
        return Placeholder(name, vars(value))
    if kind.__module__ == "types" and hasattr(value, "__dict__"):  # A SimpleNamespace.
        return Placeholder(name, vars(value))
    with suppress(Exception):
        if copy.deepcopy(value) == value:
            return Placeholder(name, text=repr(value))
    raise UnstorableError(f"it holds a {name}, which cannot be read back without running code")


def _decoded(value: Any) -> Any:
    if type(value) in SEQUENCES:
        return type(value)(map(_decoded, value))
    if type(value) not in DICTS:
        return value
    if KIND in value:
        return DECODERS[value[KIND]](*map(_decoded, value["arguments"]))
    return type(value)({key: _decoded(item) for key, item in value.items()})
