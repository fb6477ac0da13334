"""Stored runs, and the summary of several."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median


class MissingRunError(Exception):
    """A run is needed that has not been made, and is not to be made now."""


class StoredRuns:
    """Runs by their names, in a JSON file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.runs: dict[str, dict] = json.loads(path.read_text("utf-8")) if path.exists() else {}

    def once(self, name: str, make: Callable[..., dict], *args, **options) -> dict:
        """Return the figures of a run, which is made first if there is none."""
        if name not in self.runs:
            self.runs[name] = make(*args, **options)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self.runs, indent=1) + "\n", "utf-8")
            print(name, self.runs[name], flush=True)
        return self.runs[name]


def read_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows of a CSV file, or none if it does not exist."""
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def append_row(path: Path, row: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": median(values), "least": min(values), "most": max(values)}


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
