"""Which columns of a table are its targets, and whether they are classes or measurements."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array
from coarsefine.errors import CoarsefineError, warn
from coarsefine.io.description import Description
from coarsefine.io.paths import words
from coarsefine.io.tables.cells import Row, is_number, numbers
from coarsefine.tasks.multi_label import MULTI_LABEL

CLASS_WORDS = {"label", "labels", "class", "classes", "category"}
TARGET_WORDS = CLASS_WORDS | {"target", "targets"}
SPLIT_COLUMNS = ("split", "set", "subset", "partition")
IDENTIFIER_WORDS = {"id", "index", "unnamed:", "fold", "kfold"}
NOTE_WORDS = {"note", "comment", "remark", "description", "caption", "url", "date", "timestamp"}
MISSING = {"", "na", "n/a", "nan", "null", "#n/a", "?", "-"}
FEW_CLASSES = 20
TAG_SEPARATORS = "|;, "


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    file_column: int
    header: list[str] | None
    rows: list[Row]

    @property
    def width(self) -> int:
        return len(self.header or self.rows[0].cells)

    def name(self, column: int) -> str:
        """Return a column's header, or its number from 1 if there is no header."""
        return self.header[column] if self.header else str(column + 1)

    def column(self, *names: str) -> int | None:
        """Return the index of the first column with one of these names, in any case."""
        wanted = [name.strip().casefold() for name in names]
        return next((n for n in range(self.width) if self.name(n).casefold() in wanted), None)


@dataclass(frozen=True)
class Targets:
    """Each row's class number or vector, with the names of the classes or of the columns."""

    values: Array
    classes: list[str] | None
    columns: list[str] | None
    task: str | None = None
    """Where the cells tell it."""


def read(tables: Sequence[Table], options: ReadOptions, like: Description | None) -> Targets:
    """Return the targets of all rows of `tables`, in order."""
    names = _target_columns(tables[0], options.target_key, like, options.group)
    columns = [[_column(table, name) for name in names] for table in tables]
    task = like.task.name if like else options.task
    cells = [
        _cell(table, row, column, {"classify": {""}, MULTI_LABEL: set()}.get(str(task), MISSING))
        for table, indices in zip(tables, columns, strict=True)
        for row in table.rows
        for column in indices
    ]
    if len(names) == 1 and (tags := _tags(cells, names[0], task, like)):
        return tags
    count = sum(map(is_number, cells))
    is_numeric = count == len(cells) or (task != "classify" and count > len(cells) / 2)
    if len(names) == 1 and task != "regress" and not is_numeric:
        return _classes(cells, task, tables[0].path)
    values = np.concatenate(
        [
            np.transpose([numbers(table.rows, n, table.delimiter, table.path) for n in indices])
            for table, indices in zip(tables, columns, strict=True)
        ]
    )
    if (
        len(names) > 1
        or task == MULTI_LABEL
        or not _are_classes(values, names[0], task, tables[0].path)
    ):
        return Targets(values.astype(np.float32), None, names if tables[0].header else None)
    # They keep their own numbers as names, wherever those start.
    known, labels = np.unique(values[:, 0], return_inverse=True)
    return Targets(labels, [f"{value:.15g}" for value in known], None)


def _tags(cells: list[str], column: str, task: object, like: Description | None) -> Targets | None:
    """Return a 0 or 1 for each tag, if the cells are lists of them.

    Unasked, that is believed if the column's name or the punctuation says so, or if some cell lists
    labels that other cells have by themselves.
    """
    if task not in (None, MULTI_LABEL):
        return None
    distinct, known = set(cells), (like and like.class_names) or []
    is_declared = "tags" in words(column) or all(cell.startswith("[") for cell in distinct)
    for separator in TAG_SEPARATORS:
        lists = {
            cell: {cell}
            if cell in known
            else {tag.strip(" '\"") for tag in cell.strip("[]").split(separator)} - {""}
            for cell in distinct
        }
        several = [tags for tags in lists.values() if len(tags) > 1]
        alone = set().union(*(tags for tags in lists.values() if len(tags) == 1))
        uses = Counter(tag for tags in several for tag in tags)
        do_recur = len(several) > 2 and sum(count > 1 for count in uses.values()) >= len(uses) / 3
        is_marked = separator in "|;" or is_declared or (separator == "," and do_recur)
        is_list = any(tags <= alone for tags in several) or (several and is_marked)
        if (task and several) or (is_list and not all(map(is_number, distinct))):
            break
    else:
        if task is None and do_recur:
            warn(
                f"Labels such as {' '.join(sorted(several[0]))!r} share words, and each is read as "
                "one class. If they are lists of tags, add --task multi-label."
            )
        if task is None or all(map(is_number, distinct)):
            return None
    names = like.class_names if like and like.class_names else sorted(set().union(*lists.values()))
    if unknown := sorted(set().union(*lists.values()) - set(names)):
        raise CoarsefineError(
            f"The run never saw the tag {unknown[0]!r}. Remove it from the table."
        )
    values = np.array([[name in lists[cell] for name in names] for cell in cells], np.float32)
    if task is None:
        warn(
            f"The labels are read as lists of {len(names)} tags, such as {sorted(several[0])}, so "
            "the task is multi-label. If each cell is one class, add --task classify."
        )
    return Targets(values, names, None, MULTI_LABEL)


def _target_columns(
    table: Table, key: str | None, like: Description | None, group: str | None
) -> list[str]:
    """Return the names of the target columns: those given, a trained model's, or a guess."""
    if key is not None:
        return [key] if table.column(key) is not None else [one.strip() for one in key.split(",")]
    if like is not None and like.target_names and table.header:
        return like.target_names
    empty = [n for n in range(table.width) if not any(row.at(n) for row in table.rows)]
    blank = [table.name(n) for n in empty if table.header and table.name(n)]
    filled = [n for n in range(table.width) if n not in empty]
    names = [
        table.name(n) for n in filled if n not in (table.file_column, table.column(group or ""))
    ]
    names = [name for name in names if name and name.casefold() not in SPLIT_COLUMNS]
    exact = [name for name in names if name.casefold() in CLASS_WORDS]
    usual = [name for name in names if TARGET_WORDS & set(words(name))]
    others = [name for name in names if not _is_identifier(name)]
    if not exact and (named := [name for name in blank if TARGET_WORDS & set(words(name))]):
        raise CoarsefineError(
            f"The column {named[0]} of {table.path} is empty. Fill it in, or name another as the "
            "target with --target-key."
        )
    if not usual and (unused := [name for name in blank if not _is_note(name)]):
        warn(f"The column {unused[0]} of {table.path} is empty, so it is not the target.")
    for found in (names, exact, usual, others):
        if len(found) == 1:
            return found
    found = usual or others
    if found and all(_is_mostly_numbers(table, name) for name in found):
        return found
    notes = [name for name in found if _is_free_text(table, name)]
    found = [name for name in found if name not in notes]
    if len(found) == 1 or (found and all(_is_mostly_numbers(table, name) for name in found)):
        warn(f"The target is {', '.join(found)}. The text in {', '.join(notes)} is not used.")
        return found
    raise CoarsefineError(
        f"Cannot tell which column of {table.path} is the target: it has "
        f"{', '.join(map(table.name, range(table.width)))}. Name it with --target-key."
    )


def _is_mostly_numbers(table: Table, name: str) -> bool:
    column = _column(table, name)
    return sum(is_number(row.at(column)) for row in table.rows) > len(table.rows) / 2


def _is_free_text(table: Table, name: str) -> bool:
    """Return whether a column is text that cannot be classes: by its name or its cells."""
    cells = [row.at(_column(table, name)) for row in table.rows]
    if _is_mostly_numbers(table, name):
        return False
    distinct = len(set(cells))
    is_sparse = cells.count("") > len(cells) / 4
    has_no_classes = distinct == 1 or distinct > 0.75 * len(cells) or is_sparse
    return has_no_classes or _is_note(name)


def _is_note(name: str) -> bool:
    return not NOTE_WORDS.isdisjoint(word.rstrip("s") for word in words(name))


def _is_identifier(name: str) -> bool:
    return name.endswith(("ID", "Id")) or bool(IDENTIFIER_WORDS & set(words(name)))


def _column(table: Table, name: str) -> int:
    known = [table.name(n) for n in range(table.width)]
    if (column := table.column(name)) is None or known.count(known[column]) > 1:
        raise CoarsefineError(
            f"{table.path} must have one column {name!r}, and has {', '.join(known)}. Check "
            "--target-key."
        )
    return column


def _cell(table: Table, row: Row, column: int, missing: set[str]) -> str:
    if (cell := row.at(column)).casefold() in missing:
        raise CoarsefineError(
            f"Line {row.line} of {table.path} has {cell!r} for {table.name(column)}, which is no "
            "value. Fill it in, or remove the line."
        )
    return cell


def _classes(cells: list[str], task: object, path: Path) -> Targets:
    known, labels = np.unique(cells, return_inverse=True)
    spellings: dict[str, str] = {}
    for name in known.tolist():
        if (other := spellings.setdefault(name.casefold(), name)) != name and task is None:
            raise CoarsefineError(
                f"{path} has both {other!r} and {name!r}. Spell them alike, or add --task classify "
                "if they are two classes."
            )
    if task is None and len(known) > max(FEW_CLASSES, len(cells) / 2):
        raise CoarsefineError(
            f"{path} has {len(known):,} different labels in {len(cells):,} rows, such as "
            f"{cells[0]!r}. Save numbers without units, or add --task classify."
        )
    return Targets(labels, known.tolist(), None)


def _are_classes(values: Array, name: str, task: object, path: Path) -> bool:
    """Return whether a column of numbers holds classes. Refuse one that may be either."""
    has_fractions = (values % 1).any()
    has_class_name = not CLASS_WORDS.isdisjoint(words(name))
    if task is None and has_fractions and has_class_name:
        raise CoarsefineError(
            f"The column {name} of {path} holds fractions or lists. Give each file one class, or "
            "add --task regress."
        )
    if task is not None or has_fractions:
        return task == "classify"
    if has_class_name or len(np.unique(values)) <= min(FEW_CLASSES, len(values) / 2):
        return True
    raise CoarsefineError(
        f"The column {name} of {path} holds whole numbers, which may be classes or measurements. "
        "Add --task classify or --task regress."
    )
