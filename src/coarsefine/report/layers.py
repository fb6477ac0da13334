"""What the report says of a layer-parallel run."""

from matplotlib.figure import Figure

from coarsefine.report.plots import COLOURS, png, styled
from coarsefine.training.events import Event, select


def pipeline_summaries(events: list[Event]) -> list[Event]:
    """Return, for each stage of the plan with a pipeline, its parts and its measured speed-up."""
    [start] = select(events, "start")
    ends = select(events, "end")
    trained = {stage["stage"]: stage for end in ends for stage in end["stages"] if stage["steps"]}
    latest = {event["stage"]: event for event in select(events, "layers")}
    summaries = []
    for index, event in latest.items():
        if stage := trained.get(index):
            pipeline = start["plan"][index]["split"]
            measured = pipeline["layer_seconds"] * stage["steps"] / stage["seconds"]
            concurrent = stage["ranks"] > 1 and pipeline["coupling"] != "serial"
            parts = zip(event["parts"], [*pipeline["cuts"], None], strict=True)
            summaries.append(
                {
                    "stage": stage,
                    "pipeline": pipeline,
                    "parts": [part | {"end": end} for part, end in parts],
                    "measured": measured if concurrent else None,
                }
            )
    return summaries


def violation_plot(events: list[Event]) -> bytes | None:
    """Return a PNG of the constraint violation against time, if the run logged one."""
    points = [event for event in select(events, "loss") if "violation" in event]
    if not points:
        return None
    with styled():
        figure = Figure(figsize=(8.5, 2.4), layout="constrained")
        axes = figure.subplots()
        for stage in dict.fromkeys(point["stage"] for point in points):
            curve = [(p["seconds"], p["violation"]) for p in points if p["stage"] == stage]
            axes.plot(*zip(*curve, strict=True), ".-", color=COLOURS[3], markersize=3)
        axes.set(xlabel="training time (s)", ylabel="‖λ − y‖ / ‖y‖", ylim=(0, None))
        axes.set_xlim(0, 1.01 * max(event.get("seconds", 0) for event in events))
        return png(figure)
