"""Builds the user's own model from `module:callable` or `file.py:callable`."""

import copy
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from coarsefine.errors import CoarsefineError, describe
from coarsefine.io.description import Description
from coarsefine.models import NAMES


def build_own(name: str, given: Mapping[str, Any], data: Description) -> nn.Module:
    """The callable gets those facts about the data for which it has a parameter, and `given`."""
    where, _, attribute = name.rpartition(":")
    if not where:
        raise CoarsefineError(
            f"--model must be {', '.join(NAMES)}, module:callable or file.py:callable; "
            f"got {name!r}."
        )
    facts = {
        "in_channels": data.input_shape[0],
        "input_shape": tuple(data.input_shape),
        "outputs": data.outputs,
        "num_classes": data.outputs,
        "out_channels": data.outputs,
    }
    try:
        factory = getattr(_imported(where), attribute)
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        wanted = inspect.signature(factory).parameters
        model = factory(
            **{key: value for key, value in facts.items() if key in wanted} | dict(given)
        )
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        theirs = frame.filename != __file__ and "importlib" not in frame.filename
        place = f" ({frame.filename}, line {frame.lineno})" if theirs else ""
        raise CoarsefineError(
            f"Cannot build the model {name}: {describe(error)}{place}. It must be importable, and "
            f"callable with no arguments or with any of {', '.join(facts)}."
        ) from error
    if not isinstance(model, nn.Module):
        raise CoarsefineError(f"{name} returned a {type(model).__name__}. It must return a Module.")
    return model


def _imported(where: str) -> ModuleType:
    """A module by name, or a file, with the folder that it needs on the import path."""
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    spec = file and importlib.util.spec_from_file_location("coarsefine_own_model", file)
    if not spec or not spec.loader:
        return importlib.import_module(where)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
