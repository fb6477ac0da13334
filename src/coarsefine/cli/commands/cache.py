"""`coarsefine cache`."""

from collections import defaultdict
from pathlib import Path

from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.options import CacheOptions
from coarsefine.config.reading import ReadOptions
from coarsefine.config.tuning import Tuning
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.disk_cache import DiskCache, Entry
from coarsefine.data.entry import pair_entries
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape, warn
from coarsefine.grids.level import Level
from coarsefine.io.catalogue import stacked_pair
from coarsefine.io.loading import load
from coarsefine.planning.candidates import map_levels, sample_levels
from coarsefine.report.formatting import byte_size
from coarsefine.report.tables import table_lines


def run(path: Path | None, options: CacheOptions, reading: ReadOptions, tuning: Tuning) -> None:
    store = Store(tuning.cache_gb, tuning.cache_dir, disk_gb=tuning.cache_limit_gb)
    disk = DiskCache(store.folder, int(tuning.cache_limit_gb * 1e9))
    if options.clear:
        print_result(f"Freed {byte_size(disk.remove(_entries(disk, path)))} in {disk.folder}")
        return
    if not options.list:
        if path is None:
            raise CoarsefineError("Give the DATA to cache, or --list or --clear.")
        if not (tuning.cache and tuning.cache_limit_gb):
            raise CoarsefineError("The cache is off. Leave out --no-cache and --cache-limit-gb 0.")
        _build(path, reading, store)
    print_result(_listing(disk, _entries(disk, path)))


def _build(path: Path, reading: ReadOptions, store: Store) -> None:
    """Decode the data, and make the levels of `auto`. Patches are coarsened as they are cut."""
    print_status(f"Reading {path}")
    loaded = load(path, reading, store)
    data = loaded.description
    if data.patches or data.corruption is not None:
        return
    samples = ArraySamples(stacked_pair(loaded.train), store, loaded.key.part("train"))
    samples.set_entries(pair_entries(data.task.target_kind))
    full = tuple(data.input_shape[1:])
    if data.task.spatial:
        whole = Level(full, tuple(data.target_shape[-len(full) :]))
        levels = map_levels(whole, full, data.spacing or [1] * len(full))
    else:
        levels = sample_levels(full, data.spacing)
    for level in reversed(levels.values()):
        print_status(f"Making the level {format_shape(grid := level.grid)}")
        if not samples.save_level(level):
            warn(
                f"The level {format_shape(grid)} takes {byte_size(samples.bytes_at(level))}, so it "
                "and the finer ones are not cached. Raise --cache-limit-gb, or give a --cache-dir "
                "with room."
            )
            return


def _entries(disk: DiskCache, path: Path | None) -> list[Entry]:
    """Return all entries, or those of the data or the table in `path`."""
    entries = disk.entries()
    if path is None:
        return entries
    wanted = path.resolve()
    return [e for e in entries if any(Path(one).is_relative_to(wanted) for one in e.data_paths)]


def _listing(disk: DiskCache, entries: list[Entry]) -> str:
    by_source = defaultdict(list)
    for entry in entries:
        by_source[entry.source].append(entry)
    rows = [
        (source, entry.what, byte_size(entry.size), f"{entry.used.astimezone():%Y-%m-%d %H:%M}")
        for source in sorted(by_source)
        for entry in by_source[source]
    ]
    table = [*table_lines(("Data", "Kept", "Size", "Last used"), rows), ""] if rows else []
    total = byte_size(sum(entry.size for entry in entries)) if entries else "Nothing"
    return "\n".join(
        [*table, f"{total} in {disk.folder}; the limit is {byte_size(disk.limit_bytes)}."]
    )
