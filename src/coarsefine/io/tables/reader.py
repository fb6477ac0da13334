"""A table of file names with their classes or numeric targets."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, warn
from coarsefine.io import formats
from coarsefine.io.arrays.naming import split_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.description import Description
from coarsefine.io.folders import case_channels, class_folders
from coarsefine.io.folders.mask_layouts import MASK_FOLDERS, has_folder
from coarsefine.io.folders.sample_files import Format
from coarsefine.io.folders.stacking import Stacking
from coarsefine.io.paths import SPLIT_NAMES, entries
from coarsefine.io.tables import targets as table_targets
from coarsefine.io.tables.cells import DELIMITERS, Row, is_number, read_text, rows_of
from coarsefine.io.tables.file_index import FileIndex
from coarsefine.io.tables.targets import SPLIT_COLUMNS, TARGET_WORDS, Table

SUFFIXES = (".csv", ".tsv", ".txt")
SAMPLED_ROWS = 200


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if options.restoration is not None or not (found := _tables(path, options)):
        return None
    index, tables = found
    if options.ignore_index is not None:
        raise CoarsefineError("--ignore-index is not for tables. Remove the unlabelled rows.")
    files = [_file_of(table, row, index) for table in tables for row in table.rows]
    _refuse_repeats(tables, files)
    cases = [index.cases.get(file, [file]) for file in files]
    series = {file.parent for file in files}  # Rows may name the slices of one.
    if like is None and (unlisted := set(index.files).difference(series, *cases)):
        warn(f"{len(unlisted):,} files are in no row, such as {min(unlisted)}.")
    names = options.channel_names
    if names is None and any(len(case) > 1 for case in cases):
        names = case_channels.common_names(cases)
    if names is not None:
        cases = [case_channels.chosen(case, names) for case in cases]
    files, channels = [case[0] for case in cases], {case[0]: case for case in cases if names}
    targets = table_targets.read(tables, options, like)
    splits = np.array(
        [_split_of_row(table, row, len(tables) > 1) for table in tables for row in table.rows]
    )
    is_one_class = bool(targets.classes) and targets.task is None
    if targets.classes and is_one_class and like is None and "train" in splits:
        _refuse_untrained(targets.classes, targets.values[splits == "train"], tables[0].path)
    form = Format.common_to(files, options, like, store, channels)
    stacking = Stacking.common_to(form, options, like, store)
    groups = _groups(tables, options.group)
    parts = {}
    for split in dict.fromkeys(splits.tolist()):
        # In the order of their names, so that sorting the table does not change a seeded split.
        rows = sorted(np.flatnonzero(splits == split).tolist(), key=files.__getitem__)
        split_files = [files[row] for row in rows]
        parts[split] = stacking.part(split_files, targets.values[rows], store, is_one_class)
        if groups is not None:
            parts[split] = replace(parts[split], groups=groups[rows])
    kind = targets.task or ("classify" if targets.classes else "regress")
    catalogue = Catalogue("a table of files", parts, kind, targets.classes)
    catalogue = case_channels.recorded(catalogue, names)
    return stacking.described(replace(catalogue, target_names=targets.columns))


def _tables(path: Path, options: ReadOptions) -> tuple[FileIndex, list[Table]] | None:
    """Return the files and the tables that list them, or None if this is another layout."""
    named = Path(options.targets).expanduser() if options.targets else path
    if named.suffix.lower() in SUFFIXES and not named.is_dir():
        index = FileIndex(path if path.is_dir() else named.parent)
        if (table := _parse(named, index, options.input_key)) is None:
            raise CoarsefineError(
                f"No column of {named} names images, volumes or recordings in {index.root}, beside "
                "a column of targets. Give their folder as DATA, and the table as --targets."
            )
        return index, [table]
    listed = entries(path) if path.is_dir() else []
    listed = [file for file in listed if file.suffix.lower() in SUFFIXES[:2]]
    if options.targets or not listed or has_folder(path, MASK_FOLDERS):
        return None
    index = FileIndex(path)
    tables = [table for file in listed if (table := _parse(file, index, options.input_key))]
    if tables and class_folders.has_classes(path):
        warn(
            f"The classes are the folders' names. To use {tables[0].path} instead, give it as DATA."
        )
        return None
    if any(split_of(table.path.stem) == "train" for table in tables):
        tables = [table for table in tables if split_of(table.path.stem)]
    if len({split_of(table.path.stem) for table in tables}) < len(tables):
        raise CoarsefineError(
            f"Choose between {tables[0].path} and {tables[1].path}: give it as DATA."
        )
    return (index, tables) if tables else None


def _parse(path: Path, index: FileIndex, key: str | None) -> Table | None:
    """Parse a table with the delimiter and the file column under which most files are found."""
    content = read_text(path)
    candidates: dict[tuple[bool, int], list[tuple[str, int, list[list[Path]]]]] = defaultdict(list)
    for delimiter in DELIMITERS:
        some = [r for r in islice(rows_of(content, delimiter, path), SAMPLED_ROWS) if r.cells[1:]]
        for column in range(max((len(row.cells) for row in some), default=0)):
            cells = [row.at(column) for row in some]
            if key:
                is_candidate = key.casefold() in map(str.casefold, cells)
            else:
                is_counter = cells[0] in ("", "Unnamed: 0") and all(map(str.isdigit, cells[1:]))
                is_candidate = not is_counter
            if is_candidate:
                found = [index.matches(cell)[:1] for cell in cells]
                count = len({file for one in found for file in one})
                score = count > 0 and any(map(_is_file_name, cells)), count
                candidates[score].append((delimiter, column, found))
    best = max(candidates, default=(False, 0))
    if best[1] == 0:  # No column names any file.
        return None
    (delimiter, column, found), *others = candidates[best]
    if any(other[0] == delimiter and other[2] != found for other in others):
        raise CoarsefineError(f"Several columns of {path} name files. Choose one with --input-key.")
    rows = list(rows_of(content, delimiter, path))
    first = next(n for n, row in enumerate(rows) if _is_data(row, column, index))
    above = [row for row in rows[:first] if row.at(column) and sum(map(bool, row.cells)) > 1]
    # What follows a header that names its target is data, even if its file is missing.
    if headers := [row for row in above if TARGET_WORDS & set(map(str.casefold, row.cells))]:
        above = headers
        first = rows.index(headers[-1]) + 1
    return Table(path, delimiter, column, above[-1].cells if above else None, rows[first:])


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(tuple(formats.SUFFIXES))


def _is_data(row: Row, column: int, index: FileIndex) -> bool:
    """Return whether a row is data. One whose file is missing must not pass for the header."""
    cell = row.at(column)
    is_named = _is_file_name(cell) or len(index.matches(cell)) == 1
    return len(row.cells) > 1 and (is_named or is_number(cell))


def _file_of(table: Table, row: Row, index: FileIndex) -> Path:
    cell = row.at(table.file_column)
    where = f"Line {row.line} of {table.path}"
    if any(row.cells[table.width :]):
        raise CoarsefineError(
            f"{where} has more than {table.width} cells. Put quotes around values with a "
            f"{table.delimiter!r} in them."
        )
    if len(found := index.matches(cell)) > 1:
        raise CoarsefineError(f"{where} may mean {found[0]} or {found[1]}. Give more of the path.")
    if not found:
        raise CoarsefineError(
            f"{where} names {cell!r}, which is no readable file in {index.root}. Add the file, or "
            "remove the line."
        )
    return found[0]


def _refuse_repeats(tables: list[Table], files: list[Path]) -> None:
    places = [f"line {row.line} of {table.path}" for table in tables for row in table.rows]
    seen: dict[Path, str] = {}
    for file, place in zip(files, places, strict=True):
        if seen.setdefault(file, place) != place:
            raise CoarsefineError(f"{file} is in both {seen[file]} and {place}. Keep one of them.")


def _refuse_untrained(classes: list[str], trained: Array, path: Path) -> None:
    if (absent := np.setdiff1d(np.arange(len(classes)), trained)).size:
        raise CoarsefineError(
            f"The class {classes[absent[0]]!r} has no training rows in {path}. Add some, or check "
            "its spelling."
        )


def _groups(tables: list[Table], name: str | None) -> Array | None:
    """Return each row's group, if --group names a column."""
    cells = []
    for table in tables:
        if name is None or (column := table.column(name)) is None:
            return None
        if empty := next((row for row in table.rows if not row.at(column)), None):
            raise CoarsefineError(f"Line {empty.line} of {table.path} has no {name}. Fill it in.")
        cells += [row.at(column) for row in table.rows]
    return np.array(cells)


def _split_of_row(table: Table, row: Row, by_name: bool) -> str:
    """Return a row's split, from its split column or, with `by_name`, from the table's name.

    A column may set rows of train.csv aside, and never brings those of val.csv back.
    """
    named = split_of(table.path.stem) if by_name else None
    if (column := table.column(*SPLIT_COLUMNS)) is None or named in ("val", "test"):
        return named or "train"
    if (split := SPLIT_NAMES.get(row.at(column).lower(), named)) is None:
        raise CoarsefineError(
            f"Line {row.line} of {table.path} has the split {row.at(column)!r}. Write train, val "
            "or test."
        )
    return split
