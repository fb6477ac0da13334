"""The reading options that a run with --init-from takes from the earlier one."""

from pathlib import Path
from typing import Any
from warnings import catch_warnings

from coarsefine.cli.console import print_status
from coarsefine.config.reading import ReadOptions
from coarsefine.config.tuning import Tuning
from coarsefine.data.store import open_store
from coarsefine.errors import CoarsefineError
from coarsefine.io.groups import groups_of
from coarsefine.io.loading import open_splitter
from coarsefine.io.splits import Splitter
from coarsefine.runs.init_from import EarlierRun

OF_THE_INPUTS = (
    *("size", "spacing", "patch", "group", "nodata", "own_scale", "channel_axis", "input_key"),
    *("one_per_file", "masks_beside", "exif", "alpha", "unpack", "nodata_tags"),
    *("keep_aspect", "channel_names", "dimensions", "resample"),
)
OF_THE_TARGETS = "task", "target_key", "ignore_index", "background", "objects"
FOR_OTHER_DATA = "size", "keep_aspect", "group"


def inherited_reading(
    earlier: EarlierRun, path: Path, given: ReadOptions, tuning: Tuning
) -> ReadOptions:
    """Return `given` with the options of the `earlier` run that apply to the data at `path`."""
    flags = earlier.folder.read_config()
    candidates = _candidates(earlier, flags, given)
    # Other NetCDF files may have other dimensions, and still take the remaining options.
    candidates += [one | {"dimensions": None} for one in candidates if "dimensions" in one]
    for options in candidates:
        try:
            with catch_warnings(action="ignore"):  # They come again when the data is read.
                splitter = open_splitter(path, given.filled_in(options), open_store(tuning))
                if not _has_trained_samples(earlier, splitter):
                    options = _for_other_data(options, splitter)
        except CoarsefineError:  # The options do not suit this data.
            continue
        typed = [name for name in options if flags.get(name) is not None]
        if shown := [
            f"--{name.replace('_', '-')}" for name in typed if getattr(given, name) is None
        ]:
            print_status(f"Taking {', '.join(shown)} from {earlier.folder.path}")
        return given.filled_in(options)
    return given


def _candidates(
    earlier: EarlierRun, flags: dict[str, Any], given: ReadOptions
) -> list[dict[str, Any]]:
    """Return sets of options to try. The same inputs may now come with other targets."""
    known = flags | earlier.data.choices
    inputs, targets = (
        {name: known[name] for name in names if known.get(name) is not None}
        for names in (OF_THE_INPUTS, OF_THE_TARGETS)
    )
    if given.size is not None or not earlier.data.patches:
        inputs.pop("patch", None)
    if earlier.data.corruption is not None or given.task or given.target_key:
        return [inputs]
    return [inputs | targets, inputs | targets | {"task": earlier.data.task_name}, inputs]


def _has_trained_samples(earlier: EarlierRun, splitter: Splitter) -> bool:
    record, parts = earlier.split.record(splitter), splitter.catalogue.parts
    return record is not None and any(splitter.was_trained_on(n, record).any() for n in parts)


def _for_other_data(options: dict[str, Any], splitter: Splitter) -> dict[str, Any]:
    inherited = {name: options[name] for name in FOR_OTHER_DATA if name in options}
    try:
        groups_of(splitter.catalogue.parts, splitter.options.group)
    except CoarsefineError:
        inherited.pop("group", None)
    return inherited
