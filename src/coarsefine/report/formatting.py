"""Numbers, metrics and stages as text for people."""

from collections.abc import Mapping
from typing import Any

from coarsefine.errors import format_shape
from coarsefine.grids.level import grid_name, level_name
from coarsefine.plans import Stage

Metrics = Mapping[str, float | None]
PARTS = {"rmse": "RMSE of each target", "dice": "Dice of each class", "f1": "F1 of each class"}
"""The metrics that also come for each part of the targets, under names such as `dice[liver]`."""
SIZES = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"


def metrics_line(metrics: Metrics) -> str:
    """Return the overall metrics in one line."""
    return ", ".join(f"{name} {number(value)}" for name, value in overall(metrics).items())


def metrics_text(metrics: Metrics) -> str:
    """Return the overall metrics, and in a second line those of each target or class, if any."""
    lines = [f"{title}: {metrics_line(each)}" for title, each in by_part(metrics).items()]
    return "\n".join([metrics_line(metrics), *lines])


def overall(metrics: Metrics) -> Metrics:
    """Return the metrics without those of single targets or classes."""
    prefixes = tuple(f"{metric}[" for metric in PARTS)
    return {name: value for name, value in metrics.items() if not name.startswith(prefixes)}


def by_part(metrics: Metrics) -> dict[str, Metrics]:
    """Return the metrics of single targets or classes: under a title, by the part's name."""
    found: dict[str, dict[str, float | None]] = {}
    for name, value in metrics.items():
        metric, bracket, part = name.partition("[")
        if bracket and metric in PARTS:
            found.setdefault(PARTS[metric], {})[part[:-1]] = value
    return dict(found)


def stage_name(stage: Mapping[str, Any]) -> str:
    """Return a stage's name, from its event or its entry in a summary."""
    return level_label(stage) + (f", {stage['model']} model" if stage["model"] else "")


def level_label(level: Mapping[str, Any]) -> str:
    """Return the name of a level, with the coupling if it is a stage's event or summary."""
    coupling = f" {level['coupling']}" if level.get("coupling") else ""
    return level_name(level["grid"], level["window"]) + coupling


def planned_level_label(stage: Mapping[str, Any]) -> str:
    """Return `level_label` for a stage of a stored plan."""
    return level_label({**stage["level"], "coupling": (stage.get("split") or {}).get("coupling")})


def planned_stage_name(stage: dict[str, Any]) -> str:
    """Return the name of a stage of a stored plan."""
    label, planned = planned_level_label(stage), Stage.from_dict(stage)
    if planned.is_dense:
        return f"{label} (dense model)"
    if planned.refines:
        return f"{label} (refiner)"
    if planned.freezes_norms:
        return f"{label} (frozen batch norm)"
    return f"{label} (partly frozen)" if planned.trained else label


def resolution_text(resolution: Mapping[str, Any]) -> str:
    """Return a sentence on the grids of a model that has stayed coarse."""
    refiner = resolution["refiner_factors"]
    refined = f", with a refiner at {grid_name(max(refiner))}" if refiner else ""
    return (
        f"The network runs at {grid_name(max(resolution['factors']))}{refined}. The trained model "
        "takes and returns full-size samples, and is scored on them."
    )


def grid_table(grids: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and rows of the table of the grids among which `auto` has chosen."""
    bound = f"Round trip: {grids[0]['measure']}"
    rows = [
        [
            format_shape(one["grid"]) + (" (chosen)" if one["chosen"] else ""),
            f"{one['factor']:.3g}",
            "–" if one["step_seconds"] is None else f"{1000 * one['step_seconds']:,.1f} ms",
            f"{one['cost']:.0%}",
            "–" if one["round_trip"] is None else f"{one['round_trip']:.3f}",
        ]
        for one in grids
    ]
    return ["Grid", "Factor", "An ordinary step", "Cost", bound], rows


def byte_size(count: float) -> str:
    """Return a number of bytes as text such as "1.5 MB", or a dash for none."""
    if not count:
        return "–"
    scale, unit = next((pair for pair in SIZES if count >= pair[0]), SIZES[-1])
    decimals = 0 if count >= 10 * scale else 1
    return f"{count / scale:.{decimals}f} {unit}"


def corruption_text(corruption: Mapping[str, Any]) -> str:
    """Return what a stored `Corruption` does, in words."""
    parts = {
        "paired": "measured pairs",
        "blur": "a blur of {blur:g} cells",
        "scale": "{scale} times coarser" if corruption["scale"] > 1 else "",
        "noise": "noise of {noise:g} of the range",
        "missing": "{missing:.0%} missing in holes of {hole} cells",
    }
    done = ", ".join(text for key, text in parts.items() if corruption[key] and text)
    return (done + "; values from {low:g} to {high:g}").format(**corruption)
