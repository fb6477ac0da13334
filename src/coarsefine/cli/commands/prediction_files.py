"""Where `predict` may write, whatever the task."""

from collections.abc import Callable, Sequence
from pathlib import Path

from coarsefine.errors import CoarsefineError
from coarsefine.io import formats


def result_files(
    names: dict[Path, Path],
    path: Path,
    out: Path,
    suffixes_for: Callable[[Path], Sequence[str]],
    prefers_png: bool = False,
) -> list[Path]:
    """Return a file for each input: `out` itself for a single one, else its name in `out`.

    `suffixes_for` an input gives those that suit its result, the best first. An input keeps its
    own if that is among them. With `prefers_png`, it gets .png wherever that is the best.
    """
    names_a_file = formats.suffix(out) in formats.SUFFIXES or not formats.is_folder(path)
    if len(names) == 1 and names_a_file and out.suffix and not out.is_dir():
        check_suffix(out, suffixes_for(next(iter(names))))
        return [out]
    if out.is_file() or (
        formats.suffix(out) in {*formats.SUFFIXES, ".csv", ".nc"} and not out.is_dir()
    ):
        raise CoarsefineError(f"{path} is a folder, so --out must be one too.")

    def result_name(file: Path, name: Path) -> Path:
        allowed = suffixes_for(file)
        is_kept = formats.suffix(name) in allowed and not (prefers_png and allowed[0] == ".png")
        return name if is_kept else formats.with_suffix(name, allowed[0])

    return [out / result_name(file, name) for file, name in names.items()]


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
