"""The report's figures for each class, predicted against true values, and worst samples."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from coarsefine.report.formatting import number
from coarsefine.report.plots import COLOURS, GREY, png, styled
from coarsefine.tasks.base import Task
from coarsefine.tasks.categorical import CategoricalTask
from coarsefine.tasks.kinds import task_from
from coarsefine.training.events import Event, select

MOST_IN_MATRIX, MOST_IN_TABLE = 20, 100


def inspection(events: list[Event]) -> dict[str, Any] | None:
    """Return what the page shows of the event `inspection`, if the run has one."""
    if not (found := select(events, "inspection")):
        return None
    event, data = found[-1], select(events, "start")[0]["data"]
    task, classes = task_from(data["task"]), event["classes"]
    names = data["class_names"] or [str(n) for n in range(len(classes["count"]) if classes else 0)]
    columns = "count", "precision", "recall", "f1"
    rows = zip(names, *(classes[name] for name in columns), strict=False) if classes else ()
    confusion = classes["confusion"] if classes and len(names) <= MOST_IN_MATRIX else []
    return {
        "unit": "cells" if task.spatial else "samples",
        "names": names,
        "classes": list(rows)[:MOST_IN_TABLE],
        "confusion": [[(count, count / max(1, sum(row))) for count in row] for row in confusion],
        "plot": _scatter_plot(event["points"], data["target_names"]) if event["points"] else None,
        "error": task.error_text,
        "worst": [one | {"caption": _caption(one, task, names)} for one in event["worst"]],
    }


def _caption(sample: Event, task: Task, names: list[str]) -> str:
    def text(values: list[float]) -> str:
        if isinstance(task, CategoricalTask):
            return task.class_text(values, names)
        return ", ".join(map(number, values[:4])) + (", ..." if len(values) > 4 else "")

    if not isinstance(sample["true"], list):  # They are pictures.
        return ""
    return f"is {text(sample['true'])}; predicted {text(sample['predicted'])}"


def _scatter_plot(points: list[list[list[float]]], names: list[str] | None) -> bytes:
    across = min(4, len(points))
    down = math.ceil(len(points) / across)
    with styled():
        figure = Figure(
            figsize=(max(3.4, 2.15 * across), max(3.2, 2.2 * down)), layout="constrained"
        )
        for column, (true, predicted) in enumerate(np.array(points, float)):
            axes = figure.add_subplot(down, across, column + 1, box_aspect=1)
            axes.plot(true, predicted, ".", color=COLOURS[0], alpha=0.5, markersize=4)
            middle = float(np.nan_to_num(true).mean())
            axes.axline((middle, middle), slope=1, color=GREY, linewidth=0.8)
            if len(points) > 1 or names:
                axes.set_title(names[column] if names else f"target {column}", fontsize=10)
        figure.supxlabel("true", fontsize=10)
        figure.supylabel("predicted", fontsize=10)
        return png(figure)
