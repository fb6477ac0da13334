"""What a finished run shows about the resolution that its task needs."""

from coarsefine.tasks.goal import more_is_better
from coarsefine.training.events import Event, select

TOLERANCE = 0.002
"""How much worse than the final value still counts as equal, as a share of it."""


def early_quality(events: list[Event]) -> Event | None:
    """Return the first evaluation in a coarse stage that was as good as the final one."""
    [start] = select(events, "start")
    ends = select(events, "end")
    if not ends or ends[0]["metrics_on"] != "val" or ends[0].get("reached"):
        return None
    final = ends[0]["metrics"]
    full = list(start["data"]["input_shape"][1:])
    name = next(name for name in final if more_is_better(name) is not None)
    if final[name] is None:
        return None
    for event in events:
        if event["event"] not in ("evaluation", "coarse-evaluation") or event["progress"] >= 1:
            continue
        stage, value = start["plan"][event["stage"]], event["metrics"][name]
        grid, is_last_grid = stage["level"]["grid"], stage["scored"] or stage.get("refines")
        if list(grid) == full or is_last_grid or value is None or event["step"] == ends[0]["steps"]:
            continue
        shortfall = final[name] - value if more_is_better(name) else value - final[name]
        if shortfall <= TOLERANCE * abs(final[name]):
            return {"grid": grid, "metric": name, "value": value, "seconds": event["seconds"]}
    return None
