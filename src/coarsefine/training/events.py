"""Events: all that the trainer tells the outside. docs/runs.md lists them."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

Event = dict[str, Any]
Listener = Callable[[Event], object]
STOP = "stop"
"""What a callback returns to end the run."""


class Log:
    def __init__(self, listeners: Iterable[Listener]) -> None:
        self.events: list[Event] = []
        self._listeners = list(listeners)
        self._recorders: list[Listener] = []
        self.stop_requested = False

    def record_with(self, recorder: Listener) -> None:
        """Pass on each further event that is kept."""
        self._recorders.append(recorder)

    def emit(self, kind: str, **fields: Any) -> None:
        event = {"event": kind, **fields}
        # A tick is for the display only. Keeping them would make a long run's log huge.
        if kind != "tick":
            self.events.append(event)
            for recorder in self._recorders:
                recorder(event)
        for listener in self._listeners:
            answer = listener(event)
            self.stop_requested |= isinstance(answer, str) and answer == STOP


def as_listener(callback: Callable[[Event], object]) -> Listener:
    """Return a listener that gives the user's callback its own copy of each event that is kept."""

    def listen(event: Event) -> object:
        return None if event["event"] == "tick" else callback(copy.deepcopy(event))

    return listen


def select(events: Iterable[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]
