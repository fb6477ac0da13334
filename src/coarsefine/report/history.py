"""A run's evaluations as rows, and its metrics' names as experiment trackers accept them."""

import re
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from coarsefine.training.events import Event


def history_of(events: Iterable[Event]) -> list[dict[str, Any]]:
    """Return a row for each evaluation, with the means of what was logged since the one before."""
    rows: list[dict[str, Any]] = []
    recent: list[Event] = []
    for event in events:
        if event["event"] == "loss":
            is_first_since = rows and rows[-1]["step"] >= recent[-1]["step"] if recent else True
            recent = [event] if is_first_since else [*recent, event]
        elif event["event"] == "evaluation":
            logged = [{"loss": one["loss"], **one.get("logged", {})} for one in recent]
            row = {name: event[name] for name in ("step", "seconds", "stage")}
            row["lr"] = recent[-1]["lr"] if recent else None
            for name in dict.fromkeys(name for one in logged for name in one):
                row[f"train_{name}"] = fmean(one[name] for one in logged if name in one)
            rows.append(row | event["metrics"] | row)
    return rows


def loggable(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return metrics under names that MLflow, TensorBoard and Weights & Biases accept.

    `dice[left atrium]` becomes `dice/left_atrium`. Any character but a letter, a digit, `-` or `_`
    becomes `_`, and a name that is then taken gets a number at its end.
    """
    found: dict[str, Any] = {}
    for name, value in metrics.items():
        parts = name.removesuffix("]").split("[", 1)
        plain = "/".join(re.sub(r"[^\w-]", "_", part)[:100] or "_" for part in parts)
        found[plain if plain not in found else f"{plain}_{len(found)}"] = value
    return found
