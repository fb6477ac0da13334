"""Methods: each is a frozen dataclass that turns a probe into a plan, and none has a loop."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, Protocol, cast

import numpy as np
from torch.utils._pytree import tree_map_only

from coarsefine.errors import CoarsefineError, check_choice
from coarsefine.methods.auto import Auto
from coarsefine.methods.coarse_only import CoarseOnly
from coarsefine.methods.full_multiscale import FullMultiscale
from coarsefine.methods.layer_parallel import LayerParallel as LayerParallel
from coarsefine.methods.mge import MGE
from coarsefine.methods.mrmf import MRMF
from coarsefine.methods.mrt import MRT
from coarsefine.methods.plain import Plain
from coarsefine.methods.progressive import Progressive
from coarsefine.methods.windows import Windows
from coarsefine.plan import Plan
from coarsefine.planning.probe import Probe
from coarsefine.tasks.problem import Problem


class Method(Protocol):
    def plan(self, probe: Probe) -> Plan: ...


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


def resolve(
    method: str | Mapping[str, Any] | Method,
    known: dict[str, Any] = METHODS,
) -> Method:
    """A method from its name, from a mapping of `name` and options, or as it is."""
    if isinstance(method, str):
        method = {"name": method}
    if isinstance(method, Mapping):
        options = dict(method)
        name = options.pop("name", "auto")
        check_choice("method", name, known)
        kind = known[name]
        for option in options:
            check_choice(f"An option of {name}", option, ["name", *(f.name for f in fields(kind))])
        method = kind(**options)
    if type(method) not in known.values():
        raise CoarsefineError(
            f"method must be a name or an object such as coarsefine.Progressive(); got {method!r}."
        )
    return cast(Method, method)


def counts_windows(method: Method, problem: Problem) -> bool:
    """Whether the batch size is a number of windows."""
    return method.wants_windows(problem) if isinstance(method, Auto) else type(method) is Windows


def settings(method: Any) -> dict[str, Any]:
    """The mapping from which `resolve` makes the same method."""
    name = next(name for name, kind in ARMS.items() if type(method) is kind)
    return {"name": name, **tree_map_only(np.generic, lambda number: number.item(), asdict(method))}
