"""What a finished run shows about the resolution that its task needs."""

from coarsefine.tasks.goal import more_is_better
from coarsefine.training.events import Event, select

TOLERANCE = 0.002
"""Of the final value."""


def early_quality(events: list[Event]) -> Event | None:
    """The first evaluation on or from a coarser grid that was as good as the final one."""
    [start], ends = select(events, "start"), select(events, "end")
    if not ends or ends[0]["metrics_on"] != "val" or ends[0].get("reached"):
        return None
    final, full = ends[0]["metrics"], list(start["data"]["input_shape"][1:])
    name = next(name for name in final if more_is_better(name) is not None)
    if final[name] is None:
        return None
    for event in events:
        if event["event"] not in ("evaluation", "coarse-evaluation") or event["progress"] >= 1:
            continue
        grid, value = start["plan"][event["stage"]]["level"]["grid"], event["metrics"][name]
        if list(grid) == full or value is None or event["step"] == ends[0]["steps"]:
            continue
        if (value - final[name]) * (1 if more_is_better(name) else -1) >= -TOLERANCE * abs(
            final[name]
        ):
            return {"grid": grid, "metric": name, "value": value, "seconds": event["seconds"]}
    return None
