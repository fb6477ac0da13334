"""Builds the user's own model from `module:callable` or `file.py:callable`."""

import importlib
import inspect
import sys
from pathlib import Path

from torch import nn

from coarsefine.data.description import Description
from coarsefine.errors import CoarsefineError, describe


def build_own(name: str, data: Description) -> nn.Module:
    """The callable gets those facts about the data for which it has a parameter."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise CoarsefineError(
            f"--model must be resnet, unet, module:callable or file.py:callable; got {name!r}."
        )
    facts = {
        "in_channels": data.input_shape[0],
        "input_shape": tuple(data.input_shape),
        "outputs": data.outputs,
        "num_classes": data.outputs,
        "out_channels": data.outputs,
    }
    folder = Path.cwd()
    if where.endswith(".py"):
        file = Path(where).expanduser().resolve()
        if not file.is_file():
            raise CoarsefineError(f"{where} does not exist. Check the path in --model.")
        folder, where = file.parent, file.stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        factory = getattr(importlib.import_module(where), attribute)
        wanted = inspect.signature(factory).parameters
        model = factory(**{key: value for key, value in facts.items() if key in wanted})
    except Exception as error:
        raise CoarsefineError(
            f"Cannot build the model {name}: {describe(error)}. It must be importable, and "
            f"callable with no arguments or with any of {', '.join(facts)}."
        ) from error
    if not isinstance(model, nn.Module):
        raise CoarsefineError(f"{name} returned a {type(model).__name__}. It must return a Module.")
    return model
