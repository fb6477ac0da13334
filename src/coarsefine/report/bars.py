"""The one line that shows a run's progress: on a terminal, or in a notebook's cell."""

import html
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn


class TerminalBar:
    def __init__(self, console: Console) -> None:
        self._bar = Progress(
            TextColumn("{task.fields[level]}"),
            BarColumn(bar_width=24),
            TaskProgressColumn(),
            TextColumn("{task.fields[status]}"),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=1, level="", status="")

    def show(self, level: str, progress: float, status: str) -> None:
        self._bar.start()
        self._bar.update(self._task, completed=progress, level=level, status=status)
        self._bar.refresh()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


class NotebookBar:
    """A bar in one notebook output, which is updated in place. It needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, level: str, progress: float, status: str) -> None:
        from IPython.display import display

        words = html.escape(f"{progress:.0%} {level}, {status}")
        output = {"text/html": f'<progress value="{progress:.4f}"></progress> {words}'}
        if self._handle is None:
            self._handle = display(output, raw=True, display_id=True)
        else:
            self._handle.update(output, raw=True)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/html": ""}, raw=True)
