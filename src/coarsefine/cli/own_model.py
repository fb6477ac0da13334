"""Builds a user-supplied model from `module:callable` or `file.py:callable`."""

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
    """Return the model that the callable `name` builds.

    It is called with `given`, and with those facts about the data for which it has a parameter.
    """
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
        factory = getattr(_import_module(where), attribute)
        if isinstance(factory, nn.Module):
            return copy.deepcopy(factory)
        wanted = inspect.signature(factory).parameters
        arguments = {key: value for key, value in facts.items() if key in wanted} | dict(given)
        model = factory(**arguments)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        in_user_code = frame.filename != __file__ and "importlib" not in frame.filename
        location = f" ({frame.filename}, line {frame.lineno})" if in_user_code else ""
        raise CoarsefineError(
            f"Cannot build the model {name}: {describe(error)}{location}. It must be importable, "
            f"and callable with no arguments or with any of {', '.join(facts)}."
        ) from error
    if not isinstance(model, nn.Module):
        raise CoarsefineError(f"{name} returned a {type(model).__name__}. It must return a Module.")
    return model


def _import_module(where: str) -> ModuleType:
    """Import a module by name or from a file, adding the folder it needs to `sys.path`."""
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    if file is None:
        return importlib.import_module(where)
    spec = importlib.util.spec_from_file_location("coarsefine_own_model", file)
    assert spec is not None and spec.loader is not None  # A .py file always has both.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
