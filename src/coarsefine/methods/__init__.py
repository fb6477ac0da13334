"""Methods: each turns the probe's measurements into a plan, and none has a loop."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any

import numpy as np

from coarsefine.errors import CoarsefineError, check_choice
from coarsefine.methods.auto import Auto as Auto
from coarsefine.methods.coarse_only import CoarseOnly
from coarsefine.methods.full_multiscale import FullMultiscale
from coarsefine.methods.layer_parallel import LayerParallel as LayerParallel
from coarsefine.methods.mge import MGE
from coarsefine.methods.mrmf import MRMF as MRMF
from coarsefine.methods.mrt import MRT as MRT
from coarsefine.methods.plain import Plain as Plain
from coarsefine.methods.progressive import Progressive
from coarsefine.methods.windows import Windows
from coarsefine.plans import Method
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.tasks.problem import Problem

METHODS: dict[str, Any] = {
    "auto": Auto,
    "plain": Plain,
    "progressive": Progressive,
    "mrt": MRT,
    "mrmf": MRMF,
    "mge": MGE,
    "full-multiscale": FullMultiscale,
    "windows": Windows,
    "layer-parallel": LayerParallel,
}
ARMS = METHODS | {"coarse-only": CoarseOnly}
"""A comparison also has a control, which gives no model for full resolution."""


def resolve(method: str | Mapping[str, Any] | Method, known: dict[str, Any] = METHODS) -> Method:
    """Return a method from its name, from a mapping of `name` and options, or as it is."""
    if isinstance(method, str):
        method = {"name": method}
    if isinstance(method, Mapping):
        options = dict(method)
        if options and options.get("name") is None:
            raise CoarsefineError(
                f"The method has options ({', '.join(map(str, options))}) but no name. Add one of "
                f"{', '.join(known)}, as in {{name: progressive, ...}}."
            )
        name = options.pop("name", "auto")
        check_choice("method", name, known)
        kind = known[name]
        for option in options:
            check_choice(f"An option of {name}", option, ["name", *(f.name for f in fields(kind))])
        return kind(**options)
    if isinstance(method, type):
        raise CoarsefineError(f"method is a class. Pass an instance: {method.__name__}().")
    if not callable(getattr(method, "plan", None)):
        raise CoarsefineError(
            "method must be a name, an object such as coarsefine.Progressive(), or an object of "
            f"your own with a method plan(probe); got {method!r}."
        )
    return method


def counts_windows(method: Method, problem: Problem, resolution: str | float = "full") -> bool:
    """Return whether the method is probed on windows, as it may never train on whole samples."""
    if isinstance(method, Auto):
        has_small_steps = problem.config.budget.timed or resolution != "full"
        return problem.task.tied_to_cells or (problem.task.spatial and has_small_steps)
    return isinstance(method, Windows)


def resolution_for(method: Method, asked: str | float | None, is_built_in: bool) -> str | float:
    """Return the option `resolution`, or its default for this method and kind of network."""
    if asked is None:
        return "auto" if is_built_in and isinstance(method, Auto) else "full"
    if asked != "full" and not isinstance(method, Auto | Plain):
        raise CoarsefineError(
            f"The method {settings(method)['name']} ends on the full grid. Leave resolution out, "
            "or use the method auto or plain."
        )
    return asked


def settings(method: Any) -> dict[str, Any]:
    """Return a method's name and options, as a run stores them.

    From those of a built-in method, `resolve` makes it again. A user-supplied one goes by its
    class's name, and its options are its plain attributes that its constructor has arguments for.
    """
    if name := next((name for name, kind in ARMS.items() if type(method) is kind), None):
        return {"name": name, **_with_python_numbers(asdict(method))}
    if is_dataclass(method):
        names = [field.name for field in fields(method) if field.init]
    else:
        names = list(inspect.signature(method.__init__).parameters)
    options = {n: _with_python_numbers(getattr(method, n)) for n in names if hasattr(method, n)}
    plain = {name: value for name, value in options.items() if name != "name" and _is_plain(value)}
    return {"name": type(method).__name__, **plain}


def _with_python_numbers(nested: Any) -> Any:
    return map_leaves(np.generic, lambda number: number.item(), nested)


def _is_plain(value: Any) -> bool:
    """Return whether both JSON and a checkpoint can hold a value."""
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
