"""`fit`."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from coarsefine.api.signature import check_keywords, takes
from coarsefine.config.options import names_of
from coarsefine.config.training import TrainConfig
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import Run, train_model
from coarsefine.runtime.distributed import failing_together
from coarsefine.training.preparation import TrainingData


@dataclass(frozen=True)
class FitArguments(TrainConfig):
    """What `fit` takes.

    Args:
        model: Any module. It keeps its class, `state_dict` keys and shapes, device and modes.
        train: `(inputs, targets)` as tensors or arrays, channels first; a `Dataset`; or a
            `DataLoader`. Values reach the model as given, but for resampling and a cast to float.
            With `step`, samples may have any structure, and need no targets.
        val: Held-out data, in any of the same forms.
    """

    model: nn.Module
    train: Any
    val: Any = None


@takes(FitArguments)
def fit(model: nn.Module, train: Any, val: Any = None, **options: Any) -> Run:
    """Train `model` in place, coarse to fine, and measure it at full resolution.

    Under torchrun every rank calls it alike, and each gets the same model and result. Bad input
    raises `CoarsefineError` before training starts, and a loss that keeps becoming NaN, even at
    lower learning rates, raises `DivergedError`.
    """
    check_keywords("fit", options, names_of(TrainConfig))
    with (
        failing_together(options.get("tuning")),
        RunOutput(TrainConfig(**options), given=options) as output,
    ):
        config = output.resolved_config()
        return train_model(model, TrainingData.of(train, val, config), config, output)
