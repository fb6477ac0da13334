"""Numbers as people read them."""

from collections.abc import Mapping


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"


def metrics_line(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in metrics.items())
