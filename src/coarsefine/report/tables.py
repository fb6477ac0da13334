"""Tables as plain text."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a table with aligned columns."""
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(
        file=text, width=120, color_system=None, markup=False, emoji=False, force_jupyter=False
    ).print(table)
    return [line[1:].rstrip() for line in text.getvalue().splitlines() if line.strip()]
