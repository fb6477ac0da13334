"""Progress: a bar on a terminal or in a notebook, and plain lines anywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console

from coarsefine.plans import Stage
from coarsefine.report.bars import NotebookBar, TerminalBar
from coarsefine.report.formatting import (
    duration,
    metrics_line,
    metrics_text,
    number,
    planned_level_label,
    planned_stage_name,
    resolution_text,
)
from coarsefine.training.events import Event, Listener

Bar = TerminalBar | NotebookBar
LINE_SECONDS, LINE_SHARE = 5.0, 0.02
"""Without a terminal, a line waits until both have passed, so that a long job's log stays short."""
LONGEST_SILENCE = 600.0


@contextmanager
def display() -> Iterator[Listener]:
    """Yield a listener that shows a run's progress."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    bar: Bar | None = TerminalBar(console) if console.is_terminal else None
    print_line: Callable[[str], None] = console.print
    if console.is_jupyter:  # Standard error would be painted red there.
        bar, print_line = NotebookBar(), partial(print, flush=True)
    try:
        yield _Display(print_line, bar)
    finally:
        if bar is not None:
            bar.close()


class _Display:
    def __init__(self, print_line: Callable[[str], None], bar: Bar | None) -> None:
        self._print, self._bar = print_line, bar
        self._plan: list[Event] = []
        self._costs: list[float] = []
        self._stage_count, self._last_line = 0, (0.0, 0.0)
        self._stage_start: Event | None = None

    def __call__(self, event: Event) -> None:
        kind = event["event"]
        if kind in ("start", "resume"):
            self._begin(event)
        elif kind == "tick":
            self._tick(event)
        elif kind == "stage" and self._bar is None:
            self._print(f"{self._stage_title(event)} starts at {duration(event['seconds'])}")
        elif kind == "evaluation" and event["seconds"] >= LINE_SECONDS and event["progress"] < 1:
            self._print(f"at {duration(event['seconds'])}: {metrics_line(event['metrics'])}")
        elif kind == "decision" and event.get("to_full", True):
            if "to_full" in event:  # The remaining stages run at full resolution.
                self._costs = [self._costs[-1]] * len(self._costs)
            self._print(event["text"])
        elif kind == "end":
            if (reached := event["reached"]) is not None:
                self._print("Reached stop_at." if reached else "The run ended short of stop_at.")
            if resolution := event.get("resolution"):
                self._print(resolution_text(resolution))
            if event["kept_step"] != event["steps"]:
                self._print(f"Keeping the best model, that of step {event['kept_step']:,}.")
            self._print(
                f"Trained for {duration(event['seconds'])}, {event['steps']:,} steps. "
                f"On {event['metrics_on']}: {metrics_text(event['metrics'])}"
            )

    def _begin(self, event: Event) -> None:
        self._plan, self._costs = event["plan"], event["costs"]
        stages = ""
        intended = [stage for stage in self._plan if not stage.get("is_fallback")]
        self._stage_count = len(intended)
        for stage in intended:
            stages += " with a dense model at " if Stage.from_dict(stage).is_dense else ", "
            stages += "a refiner on " if stage.get("refines") else ""
            stages += "frozen batch norm on " if stage.get("freezes_norms") else ""
            stages += f"{planned_level_label(stage)} ({stage['share']:.0%})"
        ranks = f"; on {event['ranks']} ranks" if event["ranks"] > 1 else ""
        self._print(f"Stages: {stages.removeprefix(', ')}{ranks}")
        if split := self._plan[-1].get("split"):
            self._print(f"At full resolution the model is cut after {', '.join(split['cuts'])}")
        if event["event"] == "resume":
            self._print(f"Resuming at step {event['step']:,}, after {duration(event['seconds'])}")

    def _stage_title(self, event: Event) -> str:
        name = planned_stage_name(self._plan[event["stage"]])
        return f"stage {event['stage'] + 1}/{max(self._stage_count, event['stage'] + 1)} {name}"

    def _tick(self, event: Event) -> None:
        seconds, progress = event["seconds"], event["progress"]
        status = f"loss {number(event['loss'])}, {self._time_left(event)} left"
        if self._bar is not None:
            self._bar.show(self._stage_title(event), progress, status)
            return
        waited, advanced = seconds - self._last_line[0], progress - self._last_line[1]
        if waited >= (LINE_SECONDS if advanced >= LINE_SHARE else LONGEST_SILENCE):
            self._last_line = seconds, progress
            self._print(f"{self._stage_title(event)} {progress:.0%}, {status}")

    def _time_left(self, event: Event) -> str:
        """Return the time left: this stage's speed, scaled by each later stage's cost."""
        if self._stage_start is None or self._stage_start["stage"] != event["stage"]:
            self._stage_start = event
        seconds = event["seconds"] - self._stage_start["seconds"]
        progress = event["progress"] - self._stage_start["progress"]
        if progress <= 0:
            seconds, progress = event["seconds"], max(event["progress"], 1e-9)
        end = weighted = 0.0
        for stage, cost in zip(self._plan, self._costs, strict=True):
            if stage.get("is_fallback"):
                break
            end += stage["share"]
            weighted += cost * min(stage["share"], max(0.0, min(1.0, end) - event["progress"]))
        return duration(weighted / self._costs[event["stage"]] * seconds / progress)
