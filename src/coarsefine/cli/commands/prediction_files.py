"""Where `predict` may write, whatever the task."""

from collections.abc import Sequence
from pathlib import Path

from coarsefine.errors import CoarsefineError
from coarsefine.io import formats


def result_files(
    names: dict[Path, Path], path: Path, out: Path, allowed: Sequence[str]
) -> list[Path]:
    """Return a file for each input: `out` itself for a single one, else its name in `out`."""
    if not formats.is_folder(path) and out.suffix and not out.is_dir():
        check_suffix(out, allowed)
        return [out]
    if out.is_file() or (formats.suffix(out) in {*formats.SUFFIXES, ".csv"} and not out.is_dir()):
        raise CoarsefineError(f"{path} is a folder, so --out must be one too.")
    return [
        out / (name if formats.suffix(name) in allowed else formats.with_suffix(name, allowed[0]))
        for name in names.values()
    ]


def check_suffix(out: Path, allowed: Sequence[str]) -> None:
    if formats.suffix(out) not in allowed:
        raise CoarsefineError(f"--out must end in {' or '.join(allowed)}, to keep every value.")


def check_free(targets: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    """Raise if two targets clash, or if one is an input or exists without `overwrite`."""
    if len(set(targets)) < len(targets):
        twice = next(target for target in targets if targets.count(target) > 1)
        raise CoarsefineError(
            f"Two images differ only by extension, and both would become {twice}. Rename one."
        )
    if same := {target.resolve() for target in targets} & {file.resolve() for file in inputs}:
        raise CoarsefineError(f"{same.pop()} is one of the inputs. Choose another --out.")
    if not overwrite and (taken := next((t for t in targets if t.exists()), None)):
        raise CoarsefineError(f"{taken} exists. Choose another --out, or add --overwrite.")
