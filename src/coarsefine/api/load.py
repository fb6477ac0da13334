"""`load`, and the predictor that it returns."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from coarsefine.data.rows import as_tensor
from coarsefine.errors import CoarsefineError
from coarsefine.inference.predicting import Predicting
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.tasks.step import StepTask


class Predictor:
    """A finished run's model, with the preprocessing that it was trained with."""

    def __init__(self, trained: TrainedRun) -> None:
        self.trained = trained
        self.model: nn.Module = trained.model
        """The model alone, in eval mode. It takes and returns full-size samples."""
        self.class_names: list[str] | None = trained.data.class_names

    def __call__(self, inputs: Any, probabilities: bool = False) -> Any:
        """Return each sample's class number, label map or values, on the CPU.

        Args:
            inputs: A raw batch, channels first; a tuple or a dict of such, if the run was trained
                on one; or a path that `coarsefine predict` takes.
            probabilities: Return each class's probability, on axis 1, in place of the likeliest.

        Returns:
            A tensor with a row for each sample, or a list if the samples differ in size. After a
            run with `step`, it is whatever the model returns.
        """
        if isinstance(self.trained.data.task, StepTask) and not probabilities:
            return self.trained.call(inputs)
        predicting = Predicting(self.trained, probabilities)
        if isinstance(inputs, str | PathLike):
            results = predicting.of_path(Path(inputs).expanduser())
        else:
            results = predicting.of_batch(inputs)
        found = [as_tensor(np.asarray(result)) for result in results]
        if self.trained.data.task.labelled and not probabilities:
            found = [labels.long() for labels in found]
        return torch.stack(found) if len({one.shape for one in found}) == 1 else found


def load(
    run: str | Path, model: nn.Module | None = None, device: str | torch.device | None = None
) -> Predictor:
    """Open the folder of a finished run, for predictions.

    Args:
        run: The folder that `fit` or `coarsefine train` wrote.
        model: A new instance of your own model, if the run had one. It is given the run's weights.
        device: By default the machine's accelerator, else the CPU.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise CoarsefineError(f"model must be an instance of your Module; got {model!r}.")
    make_model = None if model is None else lambda options, data: model
    return Predictor(
        TrainedRun.open(Path(run), make_model, None if device is None else str(device))
    )
