"""A plan and its expected cost, as text."""

from typing import Any

from coarsefine.plans import Stage
from coarsefine.report.formatting import byte_size, duration, grid_table, planned_stage_name
from coarsefine.report.tables import table_lines

HEADINGS = "Stage", "Share", "Batch", "Steps", "A step", "Time", "Model's memory", "Cache"


def forecast_text(forecast: dict[str, Any]) -> str:
    """Return what `coarsefine plan` prints: a table of stages, the total time and the reasons."""
    stages = forecast["stages"]
    rows = [
        (
            planned_stage_name(entry["stage"]),
            f"{entry['stage']['share']:.0%}",
            str(entry["stage"]["batch_size"]),
            f"{entry['steps']:,}",
            f"{1000 * entry['step_seconds']:,.1f} ms",
            duration(entry["seconds"]),
            byte_size(entry["weight_bytes"] + entry["activation_bytes"]),
            byte_size(entry["cache_bytes"]),
        )
        for entry in stages
    ]
    total = forecast["probing_seconds"] + sum(entry["seconds"] for entry in stages)
    lines = [
        *table_lines(HEADINGS, rows),
        f"\nAbout {duration(total)} in all, of which probing takes "
        f"{duration(forecast['probing_seconds'])}. Reading and evaluating come on top.",
    ]
    first, *later = (Stage.from_dict(entry["stage"]) for entry in stages)
    if first.level.window or first.scored or any(not stage.freezes_norms for stage in later):
        plain, planned = forecast["full_resolution_seconds"], total - forecast["probing_seconds"]
        lines.append(
            f"As many steps at full resolution would take {duration(plain)}, which is "
            f"{plain / planned:.1f} times as long. But a cheaper step may teach less: only "
            "`coarsefine compare` shows the saving to equal quality."
        )
    if len(grids := forecast.get("grids", [])) > 1:
        lines += ["", *table_lines(*grid_table(grids))]
    reasons = list(forecast["reasons"])
    if any(stage.reviewed for stage in (first, *later)):
        reasons.append(
            "If a coarse grid teaches nothing, or a handover loses what was learned, the run moves "
            "to full resolution."
        )
    if reasons:
        lines += ["\nWhy:", *(f"- {reason}" for reason in reasons)]
    lines += [f"\nwarning: {warning}" for warning in forecast["warnings"]]
    return "\n".join(lines)
