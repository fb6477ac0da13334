"""Finds the file that a table's cell names, though it was written on another machine."""

from collections import defaultdict
from os.path import isfile, normpath
from pathlib import Path

from coarsefine.io import formats
from coarsefine.io.paths import all_files, text


class FileIndex:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = [file for file in all_files(root) if formats.suffix(file) in formats.SUFFIXES]
        self._named: dict[str, list[tuple[list[str], Path]]] = defaultdict(list)
        self._placed: dict[str, list[tuple[list[str], Path]]] = defaultdict(list)
        """By folder and name, since thousands of folders may each hold an image.png."""
        for file in self.files:
            inner = file.relative_to(root)
            for form in (inner, formats.with_suffix(inner, "")):
                parts = [text(part) for part in form.parts]
                self._named[parts[-1].casefold()].append((parts, file))
                self._placed["/".join(parts[-2:]).casefold()].append((parts, file))

    def matches(self, cell: str) -> list[Path]:
        """The files that fit best. Their path ends as the cell does, or the cell as their path."""
        parts = [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]
        if not parts:
            return []
        scores: dict[tuple[bool, int, bool], list[Path]] = defaultdict(list)
        name, place = parts[-1].casefold(), "/".join(parts[-2:]).casefold()
        placed = [*self._placed.get(place, ()), *self._placed.get(name, ())]
        for own, file in placed if len(parts) > 1 else self._named.get(name, ()):
            pairs = list(zip(own[::-1], parts[::-1], strict=False))
            if all(a.casefold() == b.casefold() for a, b in pairs):
                scores[len(own) == len(parts), len(pairs), all(a == b for a, b in pairs)].append(
                    file
                )
        is_path = formats.suffix(Path(parts[-1])) in formats.SUFFIXES and len(parts) > 1
        if is_path and isfile(direct := normpath(self.root / cell.replace("\\", "/"))):  # noqa: PTH113
            return [Path(direct)]
        return scores[max(scores)] if scores else []
