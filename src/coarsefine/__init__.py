"""Train a PyTorch CNN coarse-to-fine: the same quality in a fraction of the time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coarsefine.errors import CoarsefineError, CoarsefineWarning, DivergedError
from coarsefine.version import __version__ as __version__

if TYPE_CHECKING:
    from coarsefine.api.compare import compare
    from coarsefine.api.evaluate import evaluate
    from coarsefine.api.fit import fit
    from coarsefine.api.load import load
    from coarsefine.api.plan import plan
    from coarsefine.comparison.compare import Comparison
    from coarsefine.config.restoration import Restoration
    from coarsefine.config.tuning import Tuning
    from coarsefine.data.augment import Augment
    from coarsefine.grids.level import Level
    from coarsefine.grids.spacing import to_level
    from coarsefine.integrations.loader import CoarseLoader
    from coarsefine.methods.full_multiscale import FullMultiscale
    from coarsefine.methods.layer_parallel import LayerParallel
    from coarsefine.methods.mge import MGE
    from coarsefine.methods.mrmf import MRMF
    from coarsefine.methods.mrt import MRT
    from coarsefine.methods.plain import Plain
    from coarsefine.methods.progressive import Progressive
    from coarsefine.methods.windows import Windows
    from coarsefine.models.mesh_free import MeshFreeConv
    from coarsefine.optim.muon import Muon
    from coarsefine.plans import Plan, Stage
    from coarsefine.report.history import loggable
    from coarsefine.runs.run import Run

__all__ = [
    "MGE",
    "MRMF",
    "MRT",
    "Augment",
    "CoarseLoader",
    "CoarsefineError",
    "CoarsefineWarning",
    "Comparison",
    "DivergedError",
    "FullMultiscale",
    "LayerParallel",
    "Level",
    "MeshFreeConv",
    "Muon",
    "Plain",
    "Plan",
    "Progressive",
    "Restoration",
    "Run",
    "Stage",
    "Tuning",
    "Windows",
    "compare",
    "evaluate",
    "fit",
    "load",
    "loggable",
    "plan",
    "to_level",
]

# These load on first use, so that `coarsefine --help` does not wait for torch.
_MODULES = {
    "Augment": "data.augment",
    "CoarseLoader": "integrations.loader",
    "Comparison": "comparison.compare",
    "FullMultiscale": "methods.full_multiscale",
    "LayerParallel": "methods.layer_parallel",
    "Level": "grids.level",
    "MGE": "methods.mge",
    "MRMF": "methods.mrmf",
    "MRT": "methods.mrt",
    "MeshFreeConv": "models.mesh_free",
    "Muon": "optim.muon",
    "Plain": "methods.plain",
    "Plan": "plans",
    "Progressive": "methods.progressive",
    "Restoration": "config.restoration",
    "Run": "runs.run",
    "Stage": "plans",
    "Tuning": "config.tuning",
    "Windows": "methods.windows",
    "compare": "api.compare",
    "evaluate": "api.evaluate",
    "fit": "api.fit",
    "load": "api.load",
    "loggable": "report.history",
    "plan": "api.plan",
    "to_level": "grids.spacing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'coarsefine' has no attribute {name!r}")
    return getattr(import_module(f"coarsefine.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
