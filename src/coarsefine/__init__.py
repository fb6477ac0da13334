"""Train a PyTorch CNN coarse-to-fine: the same quality in a fraction of the time."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coarsefine.errors import CoarsefineError, CoarsefineWarning, DivergedError

if TYPE_CHECKING:
    from coarsefine.api import fit
    from coarsefine.comparison.compare import Comparison, compare
    from coarsefine.config.restoration import Restoration
    from coarsefine.config.tuning import Tuning
    from coarsefine.data.augment import Augment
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
    from coarsefine.runs.run import Run

__version__ = "0.1.0"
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
    "MeshFreeConv",
    "Plain",
    "Progressive",
    "Restoration",
    "Run",
    "Tuning",
    "Windows",
    "compare",
    "fit",
]

# These load on first use, so that `coarsefine --help` does not wait for torch.
_HOMES = {
    "Augment": "data.augment",
    "CoarseLoader": "integrations.loader",
    "Comparison": "comparison.compare",
    "FullMultiscale": "methods.full_multiscale",
    "LayerParallel": "methods.layer_parallel",
    "MGE": "methods.mge",
    "MRMF": "methods.mrmf",
    "MRT": "methods.mrt",
    "MeshFreeConv": "models.mesh_free",
    "Plain": "methods.plain",
    "Progressive": "methods.progressive",
    "Restoration": "config.restoration",
    "Run": "runs.run",
    "Tuning": "config.tuning",
    "Windows": "methods.windows",
    "compare": "comparison.compare",
    "fit": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'coarsefine' has no attribute {name!r}")
    return getattr(import_module(f"coarsefine.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
