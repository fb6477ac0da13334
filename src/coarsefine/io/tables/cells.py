"""The cells of a CSV or TSV file, and the numbers in them, as spreadsheets write them."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from coarsefine.errors import CoarsefineError, describe, warn
from coarsefine.io.limits import TABLE_BYTES, check_limit
from coarsefine.io.paths import normalised

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""In order of preference, since nearly any bytes are valid in the last."""
DELIMITERS = "\t;|,"
"""The comma loses a tie, since beside any other it is a decimal mark."""
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def at(self, column: int) -> str:
        """Return the cell in `column`, or "" if the row is too short."""
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    try:
        check_limit(path, path.stat().st_size, "bytes", TABLE_BYTES, "Leave out unused columns.")
        raw = path.read_bytes()
    except OSError as error:
        raise CoarsefineError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    # A table of file names is no prose, so a reading is not rejected for looking odd.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not readings:
        raise CoarsefineError(f"{path} is not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    best = min(readings, key=lambda reading: ENCODINGS.index(reading.encoding))
    if best.encoding == "cp1252":
        warn(f"{path} is not UTF-8, and is read as Windows-1252. Check its accents.")
    return str(best)


def rows_of(content: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty, with their cells stripped."""
    reader = csv.reader(
        io.StringIO(content, newline=None), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            if any(cells := [normalised(cell.strip()) for cell in cells]):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise CoarsefineError(
            f"Cannot read line {reader.line_num} of {path}: {describe(error)}. Check its quotes."
        ) from error


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(_plain(cell)))


def numbers(rows: Sequence[Row], column: int, delimiter: str, path: Path) -> list[float]:
    """Return a column's numbers, which share one decimal mark. Refuse an ambiguous 1,234."""
    cells = {row.line: _plain(row.at(column)) for row in rows}
    readings = [{line: _parse_number(cell, mark) for line, cell in cells.items()} for mark in ".,"]
    valid = [found for found in readings if None not in found.values()]
    if not valid:
        best = min(readings, key=lambda found: list(found.values()).count(None))
        line = next(line for line, value in best.items() if value is None)
        raise CoarsefineError(
            f"Line {line} of {path} has {cells[line]!r}, which is not a number like the others in "
            "its column. Correct it, or remove the line."
        )
    line = next((line for line in cells if valid[0][line] != valid[-1][line]), 0)
    if line and (delimiter == ";" or "," in cells[line]):
        raise CoarsefineError(
            f"Line {line} of {path} has {cells[line]!r}, whose mark may be for decimals or for "
            "thousands. Save the numbers without thousands, or with more or fewer decimals."
        )
    return [float(value or 0) for value in valid[0].values()]


def _plain(cell: str) -> str:
    """Return `cell` with an ASCII minus, and without spaces or apostrophes between thousands."""
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", cell).replace("−", "-")


def _parse_number(cell: str, mark: str) -> float | None:
    """Return the number in `cell` if its decimal mark is `mark`, or None if that does not fit."""
    other = "," if mark == "." else "."
    whole, _, fraction = cell.partition(mark)
    if not NUMBER.fullmatch(cell) or other in fraction or mark in fraction:
        return None
    if other in whole and not re.fullmatch(GROUPED.format(other), whole):
        return None
    return float(cell.replace(other, "").replace(mark, "."))
