"""What `predict` reads and where it may write, whatever the task."""

from collections.abc import Sequence
from pathlib import Path

from coarsefine.cli.options import OpenOptions
from coarsefine.data.rows import Rows
from coarsefine.data.sources import check_finite
from coarsefine.errors import CoarsefineError
from coarsefine.inference.predictor import TrainedRun
from coarsefine.io import formats
from coarsefine.io.arrays import hdf5_files, matlab, numpy_files, tfrecords, zarr_files
from coarsefine.io.arrays.axes import axis_like, channels_first
from coarsefine.io.arrays.naming import only_input
from coarsefine.io.paths import sample_files, warn_of_unread


def holds_arrays(path: Path) -> bool:
    """Return whether `path` holds stacked arrays, and not one file for each sample."""
    return (
        path.suffix.lower() in (".npy", ".npz", ".mat")
        or zarr_files.holds_zarr(path)
        or tfrecords.holds_tfrecords(path)
        or hdf5_files.holds_hdf5(path)
    )


def is_one_sample(
    path: Path, trained: TrainedRun, opening: OpenOptions, unless_a_stack: bool = False
) -> bool:
    """Return whether `path` is a .npy file with no axis for samples.

    An axis of length one is taken for a single channel, or with `unless_a_stack` for the samples.
    """
    if path.suffix.lower() != ".npy":
        return False
    shape = numpy_files.load(path).shape
    channels, *grid = trained.data.input_shape
    has_channels = opening.channel_axis != "none" and channels in (*shape[:1], *shape[-1:])
    if unless_a_stack and channels == 1:
        has_channels = False
    sample_ndim = len(grid) + 1 if has_channels else len(grid)
    return len(shape) <= sample_ndim


def stacked_inputs(
    path: Path, trained: TrainedRun, opening: OpenOptions
) -> tuple[Rows, str, list[str]]:
    """Return the inputs in a file of arrays, its channel axis, and the samples' names."""
    key = opening.input_key or trained.reading.input_key
    names = None
    inputs: Rows
    if path.suffix.lower() == ".npy":
        inputs = numpy_files.load(path)
    elif zarr_files.holds_zarr(path):
        inputs = zarr_files.inputs_in(path, key)
    elif tfrecords.holds_tfrecords(path):
        inputs, names = tfrecords.inputs_in(path)
    elif matlab.holds_matlab(path):
        inputs = matlab.inputs_in(path, key, trained.data)
    elif path.suffix.lower() != ".npz":
        inputs, names = hdf5_files.inputs_in(path, key, trained.data)
    else:
        inputs = only_input(numpy_files.named_arrays(path), key, path)()
    axis = axis_like(inputs, trained.data, opening.channel_axis)
    inputs = channels_first(inputs, axis)
    if len(inputs) == 0:
        raise CoarsefineError(f"{path} holds no samples. Check the file.")
    check_finite(inputs, f"inputs in {path}")
    return inputs, axis, names or [str(row) for row in range(len(inputs))]


def input_files(path: Path) -> dict[Path, Path]:
    """Return each sample's file, mapped to its path relative to `path`."""
    files = sample_files(path) if formats.is_folder(path) else [path]
    if not files or formats.suffix(files[0]) not in formats.SUFFIXES:
        raise CoarsefineError(
            f"Found no images in {path}, and no volumes, recordings or files of arrays. Check the "
            "path."
        )
    if formats.is_folder(path):
        warn_of_unread(path, files)
    return {
        file: file.relative_to(path if formats.is_folder(path) else path.parent) for file in files
    }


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
