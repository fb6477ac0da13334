"""report.html: one file, with its pictures inside."""

import base64
import math
from functools import cache
from itertools import zip_longest

import jinja2

from coarsefine.errors import format_shape
from coarsefine.report.findings import early_quality
from coarsefine.report.formatting import (
    by_part,
    byte_size,
    corruption_text,
    duration,
    grid_table,
    level_label,
    number,
    overall,
    resolution_text,
    stage_name,
)
from coarsefine.report.inspection import inspection
from coarsefine.report.layers import pipeline_summaries, violation_plot
from coarsefine.report.plots import quality_plot, sample_picture
from coarsefine.tasks.kinds import task_from
from coarsefine.training.events import Event, select

PHASES = {
    "model": "Model and optimizer",
    "data": "Waiting for data",
    "batches": "Preparing and augmenting batches",
    "resampling": "Making coarse samples",
    "exchange": "Exchanging gradients, and waiting for other ranks",
    "waiting": "Waiting for the other model's ranks",
    "probing": "Probing",
    "measuring": "Measuring the levels' variances and costs",
    "reviews": "Reviewing the coarse stages",
    "compiling": "Compiling",
    "handover": "Handovers between levels",
    "calibration": "Calibrating batch norm",
    "checkpoints": "Checkpoints",
    "other": "Everything else",
}


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("coarsefine.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_shape=format_shape,
        duration=duration,
        number=number,
        overall=overall,
        by_part=by_part,
        stage_name=stage_name,
        level_label=level_label,
        byte_size=byte_size,
        grid_table=grid_table,
        resolution_text=resolution_text,
        corruption_text=corruption_text,
        picture=sample_picture,
        share=lambda value: "–" if value is None or math.isnan(value) else f"{value:.1%}",
        percent=lambda share: f"{share:.1%}",
        inline=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
    )
    return environment.get_template("run.html")


def render(events: list[Event], title: str) -> str:
    """Return the HTML of a run's report."""
    [start] = select(events, "start")
    return _template().render(
        title=title,
        start=start,
        task=task_from(start["data"]["task"]),
        end=next(iter(select(events, "end")), None),
        failures=[] if select(events, "end") else select(events, "diverged"),
        resumes=len(select(events, "resume")),
        plot=quality_plot(events),
        pictures={
            level_label(stage["level"]): sample_picture(preview)
            for stage, preview in zip(start["plan"], start["previews"], strict=True)
            if not stage.get("is_fallback")
        },
        batch_sizes=[one["batch_size"] for one in start["plan"] if not one.get("is_fallback")],
        decisions=select(events, "decision"),
        seen=inspection(events),
        early=early_quality(events),
        handovers=select(events, "handover"),
        examples=[one for event in select(events, "examples") for one in event["examples"]],
        estimates=_multilevel_tables(start["plan"], select(events, "allocation")),
        layers=pipeline_summaries(events),
        violations=violation_plot(events),
        phases=PHASES,
    )


def _multilevel_tables(plan: list[Event], allocations: list[Event]) -> list[Event]:
    """Return each multilevel stage's levels, as last measured or else as planned."""
    estimates = []
    for index, stage in enumerate(plan):
        if not stage["coarser"]:
            continue
        measured = [event for event in allocations if event["stage"] == index]
        last = measured[-1] if measured else {}
        planned = [multiple * stage["batch_size"] for multiple in stage["multiples"] or [1]]
        columns = [last.get(name, []) for name in ("variances", "differences", "costs")]
        grids = [level["grid"] for level in (stage["level"], *stage["coarser"])]
        estimates.append(
            {
                "rows": list(zip_longest(grids, *columns, last.get("batches", planned))),
                "measured": len(measured),
                "paid": len([event for event in measured if len(event["batches"]) > 1]),
            }
        )
    return estimates
