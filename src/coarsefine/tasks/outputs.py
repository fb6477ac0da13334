"""Finding the predictions in whatever a model returns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from coarsefine.errors import CoarsefineError


def main_output(output: Any) -> Tensor:
    """Return the prediction in a model's output: `logits`, `out`, or else the first tensor."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and output:
        key = next((key for key in ("logits", "out") if key in output), next(iter(output)))
        return main_output(output[key])
    if isinstance(output, tuple | list) and output:
        return main_output(output[0])
    raise CoarsefineError(f"The model returned a {type(output).__name__}. It must return a tensor.")


def deep_supervision_outputs(output: Any, axes: int, alone: bool) -> Sequence[Tensor]:
    """Return a deeply supervised network's predictions, or none for any other output.

    They come as a list, or stacked after the samples' axis.

    In eval mode a prediction has `axes`, and may come `alone`. If it does not, outputs on one grid
    are different things, such as a mean and its variance.
    """
    if isinstance(output, Tensor):
        return output.unbind(1) if output.ndim == axes + 1 else ()
    if not isinstance(output, tuple | list) or not all(isinstance(x, Tensor) for x in output):
        return ()
    alike = all(x.ndim == axes and x.shape[:2] == output[0].shape[:2] for x in output)
    return output if alike and (alone or len({x.shape for x in output}) == len(output)) else ()
