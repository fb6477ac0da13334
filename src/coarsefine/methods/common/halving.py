"""The halving grids that `mge` and `full-multiscale` share."""

from collections.abc import Sequence

from coarsefine.errors import CoarsefineError, check_choice, check_integer, format_shape
from coarsefine.grids.level import RULES, Level, Rule, coarsened, spacing_on
from coarsefine.methods.common.levels import (
    SMALLEST_EDGE,
    is_coarser,
    warn_full_size_only,
    why_rejected,
)
from coarsefine.planning.probe import Probe

ALLOCATIONS = ("adaptive", "published")
LEVELS = 4
SMALLEST_ASKED = 4


def check_options(levels: int | None, restriction: Rule | None) -> None:
    if levels is not None:
        check_integer("levels", levels)
    if restriction is not None:
        check_choice("restriction", restriction, RULES)


def hierarchy(probe: Probe, asked: int | None, rule: Rule | None) -> tuple[Level, ...]:
    """Return halving levels, full resolution first. Fewer than were `asked` for is an error."""
    full = probe.full
    if rule is None:
        # Decimating two different grids would move an input against its target.
        rule = "decimate" if probe.task.tied_to_cells and full.grid == full.target_grid else "mean"
    levels = [full]
    while len(levels) < (asked or LEVELS):
        finer = levels[-1].grid
        spacing = probe.spacing and spacing_on(finer, full.grid, probe.spacing)
        smallest = SMALLEST_ASKED if asked else SMALLEST_EDGE
        wanted = coarsened(finer, 2, smallest, spacing, probe.kept_axes)
        level = None if wanted == finer else probe.nearest(wanted, rule)
        if level and is_coarser(level, levels[-1]) and probe.can_join(level):
            levels.append(level)
        elif asked:
            why = "that is too small to halve."
            if wanted in probe.rejected:
                why = why_rejected(probe, wanted)
            raise CoarsefineError(
                f"levels is {asked}, but samples of {format_shape(full.grid)} allow {len(levels)}, "
                f"down to {format_shape(finer)}: {why} Lower levels, or use larger samples."
            )
        else:
            break
    if levels == [full] and not asked:
        warn_full_size_only(probe)
    return tuple(levels)


def doubling(levels: Sequence[Level]) -> tuple[int, ...]:
    """Return batch multiples that double at each coarser level: 1, 2, 4 and so on."""
    return tuple(2**index for index in range(len(levels)))
