"""Plots of a run, as PNG. They use no pyplot, so the user's own figures are left alone."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from coarsefine.report.formatting import level_label
from coarsefine.training.events import Event, select

COLOURS = ("#0b6bcb", "#d9620b", "#1a8a4a", "#8f4bbf", "#b8860b", "#c2255c")
GREY = "#5b6470"


@contextmanager
def styled() -> Iterator[None]:
    """Use the report's matplotlib style, whatever the user's own is."""
    style = {
        "text.parse_math": False,  # A metric's or method's name is text, dollars and all.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": GREY,
        "font.size": 10,
        "legend.frameon": False,
    }
    with matplotlib.style.context(["default", style]):
        yield


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return buffer.getvalue()


def quality_plot(events: list[Event]) -> bytes:
    """Return a PNG of the first metric and the training loss against time, with the stages."""
    evaluations, losses = select(events, "evaluation"), select(events, "loss")
    with styled():
        figure = Figure(figsize=(8.5, 5.2), layout="constrained")
        top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        if evaluations:
            name = next(iter(evaluations[0]["metrics"]))
            values = [event["metrics"][name] for event in evaluations]
            top.plot([event["seconds"] for event in evaluations], values, "o-", color=COLOURS[0])
            top.set_ylabel(f"{name} at full resolution")
        _draw_losses(losses, select(events, "stage"), bottom)
        bottom.set(xlabel="training time (s)", ylabel="training loss at the level")
        end = max(event.get("seconds", 0) for event in events)
        bottom.set_xlim(0, 1.01 * end if end else 1)
        _mark_stages(select(events, "stage"), end, top, bottom)
        return png(figure)


def _draw_losses(losses: list[Event], stages: list[Event], axes: Axes) -> None:
    dense = [stage["stage"] for stage in stages if stage["model"] == "dense"]
    main = [event for event in losses if event["stage"] not in dense]
    axes.plot([e["seconds"] for e in main], [e["loss"] for e in main], color=COLOURS[1])
    for index in dense:
        own = [event for event in losses if event["stage"] == index]
        label = "dense model" if index == dense[0] else None
        axes.plot(
            [e["seconds"] for e in own], [e["loss"] for e in own], ".-", c=COLOURS[2], label=label
        )
    if dense:
        axes.legend()


def _mark_stages(begun: list[Event], end: float, top: Axes, bottom: Axes) -> None:
    """Draw a band for each level of the main model. A dense model has a curve of its own."""
    main = [stage for stage in begun if stage["model"] != "dense"]
    stages = [next(same) for _, same in groupby(main, level_label)]
    ends = [stage["seconds"] for stage in stages[1:]] + [end]
    for number, (stage, until) in enumerate(zip(stages, ends, strict=False)):
        shade = "#e9eef5" if number % 2 else "#f7f9fb"
        for axes in (top, bottom):
            axes.axvspan(stage["seconds"], until, color=shade, lw=0)
        label = level_label(stage)
        narrow = until - stage["seconds"] < 0.012 * len(label) * end
        top.text(
            (stage["seconds"] + until) / 2,
            1.02,
            label,
            transform=top.get_xaxis_transform(),
            ha="center",
            va="bottom",
            rotation=90 if narrow else 0,
            color=GREY,
            fontsize=9,
        )


def sample_picture(preview: Event) -> bytes:
    """Return a PNG of a preview: a curve for a signal, and otherwise an image."""
    cells = np.frombuffer(base64.b64decode(preview["bytes"]), np.uint8).reshape(preview["shape"])
    if cells.ndim == 2:
        with styled():
            figure = Figure(figsize=(2.4, 1.4))
            axes = figure.add_axes((0, 0, 1, 1), ylim=(-8, 263))
            axes.plot(cells[0], color=COLOURS[0], linewidth=0.8, drawstyle="steps-mid")
            axes.set_axis_off()
            return png(figure)
    buffer = io.BytesIO()
    Image.fromarray(np.moveaxis(cells, 0, -1) if len(cells) == 3 else cells[0]).save(buffer, "PNG")
    return buffer.getvalue()
