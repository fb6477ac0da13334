"""The tasks whose targets are real numbers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from coarsefine.tasks.base import Task


@dataclass(frozen=True)
class Regression(Task):
    """Each sample has a number or a vector."""

    kind: str = "regress"

    def cast(self, targets: Tensor, float_type: torch.dtype, for_user_loss: bool) -> Tensor:
        # A user-supplied loss may take a vector of indices.
        return targets if for_user_loss and targets.dtype == torch.int64 else targets.to(float_type)


@dataclass(frozen=True)
class FieldRegression(Task):
    """Each cell of a grid has a number or a vector."""

    kind: str = "field"
    target_kind = "field"
    allows_gaps = True
