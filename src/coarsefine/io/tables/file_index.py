"""Finds the file that a table's cell names, though it was written on another machine."""

from collections import defaultdict
from os.path import isfile, normpath
from pathlib import Path

from coarsefine.io import formats
from coarsefine.io.folders.case_channels import MOST_CHANNELS
from coarsefine.io.paths import all_files, is_named_as_mask, normalised


class FileIndex:
    """The sample files below `root`, indexed by name with and without the suffix."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = [file for file in all_files(root) if formats.suffix(file) in formats.SUFFIXES]
        self._by_name: dict[str, list[tuple[list[str], Path]]] = defaultdict(list)
        self._by_folder_and_name: dict[str, list[tuple[list[str], Path]]] = defaultdict(list)
        """A second index, since thousands of folders may each hold an image.png."""
        self.cases = _case_folders(root, self.files)
        """The scans in each folder that may be one case, which a cell may name too."""
        for file in (*self.files, *self.cases):
            inner = file.relative_to(root)
            for variant in dict.fromkeys((inner, formats.with_suffix(inner, ""))):
                parts = [normalised(part) for part in variant.parts]
                self._by_name[parts[-1].casefold()].append((parts, file))
                self._by_folder_and_name["/".join(parts[-2:]).casefold()].append((parts, file))

    def matches(self, cell: str) -> list[Path]:
        """Return the files that fit best: their path ends in the cell, or the cell in theirs."""
        parts = [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]
        if not parts:
            return []
        scores: dict[tuple[bool, int, bool], list[Path]] = defaultdict(list)
        name = parts[-1].casefold()
        if len(parts) == 1:
            candidates = self._by_name.get(name, [])
        else:
            keys = "/".join(parts[-2:]).casefold(), name
            candidates = [entry for key in keys for entry in self._by_folder_and_name.get(key, [])]
        for file_parts, file in candidates:
            pairs = list(zip(file_parts[::-1], parts[::-1], strict=False))
            if all(a.casefold() == b.casefold() for a, b in pairs):
                same_case = all(a == b for a, b in pairs)
                scores[len(file_parts) == len(parts), len(pairs), same_case].append(file)
        is_path = formats.suffix(Path(parts[-1])) in formats.SUFFIXES and len(parts) > 1
        if is_path and isfile(direct := normpath(self.root / cell.replace("\\", "/"))):  # noqa: PTH113
            return [Path(direct)]
        best = scores[max(scores)] if scores else []
        return [file for file in best if file not in self.cases] or best


def _case_folders(root: Path, files: list[Path]) -> dict[Path, list[Path]]:
    """Return the folders below `root` whose few scans all lie side by side, without any masks."""
    below = defaultdict(list)
    for file in files:
        if formats.format_of(file).holds_scans and not is_named_as_mask(file.name):
            for folder in file.relative_to(root).parents[:-1]:
                below[root / folder].append(file)
    return {
        folder: scans
        for folder, scans in below.items()
        if len(scans) <= MOST_CHANNELS and len({scan.parent for scan in scans}) == 1
    }
