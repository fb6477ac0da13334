"""What all tasks with classes share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from coarsefine.data.rows import Array
from coarsefine.tasks.base import Task


class CategoricalTask(Task, ABC):
    """A task whose model gives scores of classes on axis 1."""

    categorical = True

    @abstractmethod
    def class_probabilities(self, scores: Tensor) -> Tensor:
        """Return each class's probability."""

    @abstractmethod
    def decide(self, scores: Tensor) -> Tensor:
        """Return the classes that the scores predict, in the form of the targets."""

    @abstractmethod
    def indicators(self, decided: tuple[Tensor, Tensor], classes: int) -> tuple[Tensor, Tensor]:
        """Return `decisions` with a channel of ones and zeros for each class."""

    @abstractmethod
    def class_counts(self, predicted: Tensor, truth: Tensor, classes: int) -> Tensor:
        """Return the hits, labels and predictions of each class, as (samples, 3, classes)."""

    @abstractmethod
    def class_text(self, values: Sequence[float], names: Sequence[str]) -> str:
        """Return the names of the classes in one sample's `decisions`."""

    def foreground(self, classes: int) -> list[int]:
        """Return the classes that have a Dice score."""
        return list(range(classes))

    def overall_scores(self, by_class: dict[str, Any]) -> dict[str, float]:
        """Return the metrics that come before the mean F1 or Dice, from those of each class."""
        return {}

    def decode(self, scores: Tensor, input_dtype: np.dtype | None = None) -> Array:
        return self.decide(scores).cpu().numpy()
