"""What the report says of a layer-parallel run."""

from matplotlib.figure import Figure

from coarsefine.report.plots import COLOURS, png, styled
from coarsefine.training.events import Event, select


def layer_stages(events: list[Event]) -> list[Event]:
    """For each stage of the plan that was cut: its parts, and the speed-up that it showed."""
    [start], ends = select(events, "start"), select(events, "end")
    stints = {stint["stage"]: stint for end in ends for stint in end["stages"] if stint["steps"]}
    found = []
    for stage, event in {event["stage"]: event for event in select(events, "layers")}.items():
        if stint := stints.get(stage):
            split = start["plan"][stage]["split"]
            measured = split["layer_seconds"] * stint["steps"] / stint["seconds"]
            concurrent = stint["ranks"] > 1 and split["coupling"] != "serial"
            parts = zip(event["parts"], [*split["cuts"], None], strict=True)
            found.append(
                {
                    "stint": stint,
                    "split": split,
                    "parts": [part | {"end": end} for part, end in parts],
                    "measured": measured if concurrent else None,
                }
            )
    return found


def violation_plot(events: list[Event]) -> bytes | None:
    points = [event for event in select(events, "loss") if "violation" in event]
    if not points:
        return None
    with styled():
        figure = Figure(figsize=(8.5, 2.4), layout="constrained")
        axes = figure.subplots()
        for stage in dict.fromkeys(point["stage"] for point in points):
            own = [(p["seconds"], p["violation"]) for p in points if p["stage"] == stage]
            axes.plot(*zip(*own, strict=True), ".-", color=COLOURS[3], markersize=3)
        axes.set(xlabel="training time (s)", ylabel="‖λ − y‖ / ‖y‖", ylim=(0, None))
        axes.set_xlim(0, 1.01 * max(event.get("seconds", 0) for event in events))
        return png(figure)
