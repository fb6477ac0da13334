"""Numbers as people read them."""

from collections.abc import Mapping
from typing import Any

from coarsefine.grids.level import level_name

Metrics = Mapping[str, float | None]
EACH = "rmse["
SIZES = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"


def metrics_line(metrics: Metrics) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in overall(metrics).items())


def metrics_text(metrics: Metrics) -> str:
    """The line, and under it each target's own error."""
    each = [f"{name} {number(value)}" for name, value in each_target(metrics).items()]
    return metrics_line(metrics) + (f"\nRMSE of each target: {', '.join(each)}" if each else "")


def overall(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if not name.startswith(EACH)}


def each_target(metrics: Metrics) -> Metrics:
    return {name[len(EACH) : -1]: v for name, v in metrics.items() if name.startswith(EACH)}


def stage_name(stage: Mapping[str, Any]) -> str:
    """From a stage's event or its entry in a summary."""
    return place(stage) + (f", {stage['model']} model" if stage["model"] else "")


def place(level: Mapping[str, Any]) -> str:
    """From a level, or from a stage's event or summary, which also name any coupling."""
    coupling = f" {level['coupling']}" if level.get("coupling") else ""
    return level_name(level["grid"], level["window"]) + coupling


def planned_place(stage: Mapping[str, Any]) -> str:
    return place({**stage["level"], "coupling": (stage.get("split") or {}).get("coupling")})


def size(count: float) -> str:
    """Of bytes."""
    scale, unit = next(pair for pair in SIZES if count >= pair[0] or pair is SIZES[-1])
    return f"{count / scale:.{0 if count >= 10 * scale else 1}f} {unit}" if count else "–"


def corruption_text(corruption: Mapping[str, Any]) -> str:
    parts = {
        "paired": "measured pairs",
        "blur": "a blur of {blur:g} cells",
        "scale": "{scale} times coarser" * (corruption["scale"] > 1),
        "noise": "noise of {noise:g} of the range",
        "missing": "{missing:.0%} missing in holes of {hole} cells",
    }
    done = ", ".join(text for key, text in parts.items() if corruption[key] and text)
    return (done + "; values from {low:g} to {high:g}").format(**corruption)
