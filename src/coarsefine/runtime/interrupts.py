"""Ctrl-C and SIGTERM: the run finishes its step, writes a checkpoint, and only then stops."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

SIGNALS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_received: list[int] = []


class Interrupted(KeyboardInterrupt):
    """A signal ended the run, after a checkpoint was written."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message, number)
        self.number = number

    def __str__(self) -> str:
        return str(self.args[0])


def received() -> int:
    """Return the number of the signal that has been deferred, or 0."""
    return _received[0] if _received else 0


@contextmanager
def deferred() -> Iterator[None]:
    """Note Ctrl-C and SIGTERM for `received`, in place of stopping at once.

    A second Ctrl-C does stop at once. A signal that the program handles itself is left alone.
    """
    is_main = threading.current_thread() is threading.main_thread()
    ours = [n for n, usual in SIGNALS.items() if is_main and signal.getsignal(n) == usual]
    with ExitStack() as undo:
        for number in ours:
            signal.signal(number, _note)
            undo.callback(_received.clear)
            undo.callback(signal.signal, number, SIGNALS[number])
        yield
        late = received()
    if late in ours:  # It came after the last step, and the run has finished.
        signal.raise_signal(late)


def _note(number: int, frame: Any) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt
    _received.append(number)
