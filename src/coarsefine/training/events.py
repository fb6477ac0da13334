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
        self._append: Listener = lambda event: None
        self._rewrite: Callable[[list[Event]], object] = lambda events: None
        self.stop_requested = False

    def record_with(self, rewrite: Callable[[list[Event]], object], append: Listener) -> None:
        """Have the events so far written, and then each further one that is kept."""
        self._rewrite, self._append = rewrite, append
        self.record_again()

    def record_again(self) -> None:
        """Replace the record, after `events` has been."""
        self._rewrite(self.events)

    def emit(self, kind: str, **fields: Any) -> None:
        event = {"event": kind, **fields}
        # A tick is for the display only. Keeping them would make a long run's log huge.
        if kind != "tick":
            self.events.append(event)
            self._append(event)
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
