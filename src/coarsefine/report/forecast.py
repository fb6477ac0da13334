"""A plan and its expected cost, as text."""

from typing import Any

from coarsefine.plan import Stage
from coarsefine.report.formatting import duration, planned_place, size
from coarsefine.report.tables import table_lines, text_table

HEADINGS = "Stage", "Share", "Batch", "Steps", "A step", "Time", "Model's memory", "Cache"


def forecast_text(found: dict[str, Any]) -> str:
    stages, plan = found["stages"], [Stage.from_dict(one["stage"]) for one in found["stages"]]
    rows = [
        (
            planned_place(one["stage"]) + " (dense model)" * stage.is_dense,
            f"{stage.share:.0%}",
            str(stage.batch_size),
            f"{one['steps']:,}",
            f"{1000 * one['step_seconds']:,.1f} ms",
            duration(one["seconds"]),
            size(one["weight_bytes"] + one["activation_bytes"]),
            size(one["cache_bytes"]),
        )
        for one, stage in zip(stages, plan, strict=True)
    ]
    table = text_table(*HEADINGS)
    for row in rows:
        table.add_row(*row)
    total = found["probing_seconds"] + sum(one["seconds"] for one in stages)
    reasons = list(found["reasons"])
    if any(stage.reviewed for stage in plan):
        reasons.append(
            "If a coarse grid teaches nothing, or a handover loses what was learned, the run moves "
            "to full resolution."
        )
    return "\n".join(
        [
            *table_lines(table),
            f"\nAbout {duration(total)} in all, of which probing takes "
            f"{duration(found['probing_seconds'])}. Reading and evaluating come on top.",
            *["\nWhy:"] * bool(reasons),
            *(f"- {reason}" for reason in reasons),
            *(f"\nwarning: {warning}" for warning in found["warnings"]),
        ]
    )
