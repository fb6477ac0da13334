"""Which dimensions of NetCDF variables are a sample's channels and grid. The rest count samples."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from coarsefine.config.reading import ReadOptions

Roles = dict[str, list[str]]
"""The dimensions under "channels" and "grid". A leading minus says that coordinates descend.

The coordinates of a dimension of channels, such as level, are under "level=".
"""

SAMPLES = re.compile(
    r"(.*_)?(time|date|day|month|year|sample|example|batch|case|member|number|realization)s?", re.I
)
CHANNELS = re.compile(r"(channel|band|variable|var|feature|component)s?|c", re.I)
SPACE = re.compile(
    r"n?[xyz][ct]?|r?(lat|lon).*|.*(lev|level|depth|height|altitude|row|col|column)s?"
    r"|south_north|west_east|bottom_top",
    re.I,
)


def roles_for_training(
    dataset: Any, inputs: Mapping[str, int], targets: Mapping[str, int], options: ReadOptions
) -> Roles:
    """Return the roles, going by the dimensions' names and by which of them the targets have."""
    given = [name for name, size in inputs.items() if size > 1]
    samples = [name for name in given[:-1] if name in targets and SAMPLES.fullmatch(name)]
    if len(given) > 1 and given[-1] in targets and SAMPLES.fullmatch(given[-1]) and not samples:
        samples = given[-1:]
    if given[1:] and not samples and len(given) == len(inputs):
        is_named = SPACE.fullmatch(given[0]) or CHANNELS.fullmatch(given[0])
        if options.one_per_file is False or (given[0] in targets and not is_named):
            samples = given[:1]
    own = [name for name in given if options.one_per_file or name not in samples]
    grid = [name for name in own if not CHANNELS.fullmatch(name)]
    # Where the targets are maps, a dimension that they lack, such as height, gives channels.
    grid = [name for name in grid if name in targets] or grid
    if options.channel_axis is not None:
        grid = {"first": own[1:], "last": own[:-1], "none": own}[options.channel_axis]
    channels = [name for name in own if name not in grid]
    known = {f"{name}=": values for name in channels if (values := coordinates(dataset, name))}
    return {"channels": directed(dataset, channels), "grid": directed(dataset, grid), **known}


def roles_for_model(dataset: Any, inputs: Mapping[str, int], grid_axes: int) -> Roles:
    """Return the roles for a model that was trained on other files: the grid comes last."""
    channels = [name for name in inputs if CHANNELS.fullmatch(name)]
    grid = [name for name in inputs if name not in channels][-grid_axes:]
    return {"channels": directed(dataset, channels), "grid": directed(dataset, grid)}


def coordinates(dataset: Any, name: str) -> list[str]:
    """Return what tells a dimension's channels apart. Times do not, since each file has its own."""
    if name not in dataset.coords or SAMPLES.fullmatch(name):
        return []
    if " since " in str(dataset[name].attrs.get("units")):
        return []
    values = dataset[name].values
    return [f"{x:g}" for x in values] if values.dtype.kind == "f" else values.astype(str).tolist()


def directed(dataset: Any, names: Sequence[str]) -> list[str]:
    """Return the names, with a minus before each whose coordinates are descending numbers."""

    def descends(name: str) -> bool:
        values = dataset[name].values
        return bool(values.dtype.kind in "iuf" and len(values) > 1 and values[0] > values[1])

    return [f"-{name}" if descends(name) else name for name in names]


def undirected(names: Sequence[str]) -> list[str]:
    return [name.removeprefix("-") for name in names]
