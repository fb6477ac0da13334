"""The table of tasks, and how one is rebuilt from its stored form."""

from collections.abc import Mapping
from typing import Any

from coarsefine.tasks.base import Task
from coarsefine.tasks.labels import Classification, Segmentation
from coarsefine.tasks.multi_label import MultiLabelClassification, MultiLabelSegmentation
from coarsefine.tasks.restoration.corruption import Corruption
from coarsefine.tasks.restoration.task import RestorationTask
from coarsefine.tasks.step import DetectionTask, MapStepTask, StepTask
from coarsefine.tasks.values import FieldRegression, Regression

TASKS: dict[tuple[str, bool], type[Task]] = {
    ("classify", False): Classification,
    ("regress", False): Regression,
    ("segment", False): Segmentation,
    ("field", False): FieldRegression,
    ("regress", True): MultiLabelClassification,
    ("field", True): MultiLabelSegmentation,
    **{(task.kind, False): task for task in (StepTask, MapStepTask, DetectionTask)},
}
"""Each class by its stored `kind` and `multi_label`. A restoration is a field with a corruption."""
KINDS = ["classify", "regress", "segment", "field"]


def task_from(stored: Mapping[str, Any], corruption: Corruption | None = None) -> Task:
    """Return the task that has these fields."""
    if corruption is not None:
        return RestorationTask(corruption)
    return TASKS[stored["kind"], stored.get("multi_label", False)](**stored)
