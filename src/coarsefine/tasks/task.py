"""The names that io/ and cli/ still import from here. Each is defined in another module."""

from typing import Any

from coarsefine.tasks.base import TORCH_IGNORE, KnownTargets, Task
from coarsefine.tasks.choice import infer_kind
from coarsefine.tasks.kinds import TASKS
from coarsefine.tasks.label_values import VOID
from coarsefine.tasks.multi_label import MULTI_LABEL

__all__ = ["MULTI_LABEL", "TORCH_IGNORE", "VOID", "KnownTargets", "Task", "infer_kind"]


def _new(cls: type[Task], /, *arguments: Any, **fields: Any) -> Task:
    """Make `Task(kind, ...)` an instance of the class for that kind, as `task_from` does."""
    if cls is Task:
        kind = arguments[0] if arguments else fields["kind"]
        cls = TASKS[kind, fields.get("multi_label", False)]
    return object.__new__(cls)


Task.__new__ = staticmethod(_new)  # type: ignore[assignment]
