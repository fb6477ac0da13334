"""Plots of a run, as PNG. They use no pyplot, so the user's own figures are left alone."""

import base64
import io
from collections.abc import Iterator, Sequence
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
    """Return a PNG of the first metric, the losses and the learning rate, with the stages."""
    evaluations, losses = select(events, "evaluation"), select(events, "loss")
    times, [start] = [event["seconds"] for event in evaluations], select(events, "start")
    name = next(iter(evaluations[0]["metrics"])) if evaluations else "loss"
    split = "held-out" if start["samples"]["val"] else "training samples"
    heights = (3, 1.2) if name == "loss" else (3, 2.4, 1.2)
    with styled():
        figure = Figure(figsize=(8.5, 0.95 * sum(heights)), layout="constrained")
        panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
        *_, of_losses, of_rates = panels
        if name != "loss":
            panels[0].plot(times, [e["metrics"][name] for e in evaluations], "o-", color=COLOURS[0])
            panels[0].set_ylabel(f"{name} ({split})")
        _draw_losses(losses, select(events, "stage"), of_losses)
        scored = [event["metrics"]["loss"] for event in evaluations]
        of_losses.plot(times, scored, "o-", color=COLOURS[0], label=f"{split}, at full size")
        values = [x for x in (*scored, *(e["loss"] for e in losses)) if x is not None]
        if values and 0 < 20 * min(values) < max(values):
            of_losses.set_yscale("log")
        of_losses.set_ylabel("loss")
        of_losses.legend()
        of_rates.plot([e["seconds"] for e in losses], [e["lr"] for e in losses], color=GREY)
        end = max(event.get("seconds", 0) for event in events)
        of_rates.set(xlabel="training time (s)", ylabel="learning rate", xlim=(0, 1.01 * end or 1))
        of_rates.set_ylim(bottom=0)
        _mark_stages(select(events, "stage"), end, panels)
        return png(figure)


def _draw_losses(losses: list[Event], stages: list[Event], axes: Axes) -> None:
    dense = [stage["stage"] for stage in stages if stage["model"] == "dense"]
    main = [event for event in losses if event["stage"] not in dense]
    times, values = ([event[name] for event in main] for name in ("seconds", "loss"))
    axes.plot(times, values, color=COLOURS[1], linewidth=1, label="training, at the level")
    for index in dense:
        own = [event for event in losses if event["stage"] == index]
        label = "dense model" if index == dense[0] else None
        axes.plot(
            [e["seconds"] for e in own], [e["loss"] for e in own], ".-", c=COLOURS[2], label=label
        )


def _mark_stages(begun: list[Event], end: float, panels: Sequence[Axes]) -> None:
    """Draw a band for each level of the main model. A dense model has a curve of its own."""
    main = [stage for stage in begun if stage["model"] != "dense"]
    stages = [next(same) for _, same in groupby(main, level_label)]
    ends = [stage["seconds"] for stage in stages[1:]] + [end]
    for number, (stage, until) in enumerate(zip(stages, ends, strict=False)):
        shade = "#e9eef5" if number % 2 else "#f7f9fb"
        for axes in panels:
            axes.axvspan(stage["seconds"], until, color=shade, lw=0)
        label = level_label(stage)
        narrow = until - stage["seconds"] < 0.012 * len(label) * end
        panels[0].text(
            (stage["seconds"] + until) / 2,
            1.02,
            label,
            transform=panels[0].get_xaxis_transform(),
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
