"""What the report shows of the last evaluation: its worst samples, and predicted against true."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.tasks.base import Task
from coarsefine.tasks.pictures import map_pictures, thumbnail

WORST, POINTS, COLUMNS = 6, 400, 8
CELLS_OF_A_FIELD = 4
"""How many cells of each field give a point."""


class Inspection:
    """It sees this rank's samples only, and numbers them in their order."""

    def __init__(self, task: Task) -> None:
        self._task, self._count = task, 0
        self._worst: list[tuple[float, int, dict[str, Any]]] = []
        self._points: list[Tensor] = []

    def add(
        self,
        output: Any,
        batch: Batch,
        read_inputs: Callable[[], Tensor] | None = None,
        name: str | None = None,
    ) -> None:
        """Look at a batch. A large sample has a `name`, and its inputs are read only if shown."""
        first, self._count = self._count, self._count + len(batch)
        task = self._task
        if (pair := task.align(output, batch)) is None or pair[1].is_complex():
            return
        if task.categorical and not task.has_classes:
            return  # The targets are whole numbers that only the user-supplied loss understands.
        predicted, truth = task.decisions(pair)
        if not task.categorical:
            self._add_points(predicted, truth)
        errors = task.sample_errors(pair[0], predicted, truth).nan_to_num(0)
        for error, row in zip(
            *(x.tolist() for x in errors.topk(min(WORST, len(errors)))), strict=True
        ):
            if len(self._worst) == WORST and error <= self._worst[0][0]:
                break
            inputs = batch.inputs[row] if read_inputs is None else read_inputs()
            shown = {"sample": name or first + row, "error": error}
            if task.spatial:
                shown |= map_pictures(task, inputs, truth[row], predicted[row])
            else:
                values = {"true": truth[row], "predicted": predicted[row]}
                shown |= {"input": thumbnail(inputs)} | {
                    k: v.flatten().tolist() for k, v in values.items()
                }
            push = heapq.heappushpop if len(self._worst) == WORST else heapq.heappush
            push(self._worst, (error, first + row, shown))

    def findings(self, names: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the fields `worst` and `points` of the event `inspection`."""
        ranked = sorted(self._worst, key=lambda one: (-one[0], one[1]))
        worst = [shown | {"sample": names[row]} if names else shown for _, row, shown in ranked]
        if not self._points:
            return {"worst": worst, "points": []}
        points = torch.cat(self._points, 1)
        if (known := ~points[0].isnan().any(1)).any():
            points = points[:, known]
        points = points[:, :: -(-points.shape[1] // POINTS)]
        return {"worst": worst, "points": points.permute(2, 0, 1).tolist()}

    def _add_points(self, predicted: Tensor, truth: Tensor) -> None:
        """Keep the true and the predicted value of some cells, as (2, points, columns)."""
        pair = torch.stack([truth, predicted.to(truth.dtype)]).float()
        if self._task.spatial:
            pair = pair.flatten(2)
            cells = (torch.arange(CELLS_OF_A_FIELD) * 0.618 + 0.382 * self._count) % 1
            pair = pair[..., (cells * pair.shape[2]).long()].reshape(2, -1, 1)
        self._points.append(pair.reshape(2, pair.shape[1], -1)[..., :COLUMNS].cpu())
