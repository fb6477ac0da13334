"""Restriction and prolongation along any number of trailing axes.

Every grid covers the same extent, and cell `i` of `n` is centred at `(i + 0.5) / n`.
"""

import math
from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from coarsefine.grids.level import EntryRule, Grid, Rule

LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
LEAST_WEIGHT = 1e-9
SHORT_BLOCK = 8
"""Up to this length, adding a block's slices is faster than torch's reduction over it."""


def is_integer(x: Tensor) -> bool:
    """Return whether a tensor holds whole numbers or booleans, going by its dtype."""
    return not (x.is_floating_point() or x.is_complex())


def as_real(x: Tensor) -> Tensor:
    """Return a batch as float32. Imaginary parts become further channels."""
    return (torch.cat([x.real, x.imag], 1) if x.is_complex() else x).float()


def resample(
    x: Tensor, grid: Grid, rule: EntryRule = "antialias", periodic: Sequence[int] = ()
) -> Tensor:
    """Return `x` resampled to `grid`, which replaces its last `len(grid)` axes.

    - `antialias` filters with a triangle as wide as two cells of the coarser grid. It wraps
      around on the `periodic` axes of the grid. The other rules never look past an end.
    - `mean` averages what each new cell covers, so it conserves the integral.
    - `decimate` takes the value under each new cell's centre. At an even factor that lies
      between two cells, and it takes the later one, which shifts the values by half a cell.
    - `alternate` takes the later and the earlier one in turn. So on average a label map stays
      aligned with the means of its inputs. Unlike a majority vote, it does not erase thin classes.

    Floats, real or complex, keep their dtype. So do integers under the last two rules, and uint8
    under `antialias` on the CPU, which is rounded. Other integers become float32.

    NaN is a missing cell. On the CPU a new cell is the mean of those that are not, if it has any.
    Elsewhere looking would make the host wait, so one missing cell makes the new one missing.
    """
    if tuple(x.shape[x.ndim - len(grid) :]) == tuple(grid):
        return x
    if rule == "alternate":
        return _alternate(x, grid)
    if x.is_complex():
        return torch.complex(*(resample(part, grid, rule, periodic) for part in (x.real, x.imag)))
    y = resample_complete(x, grid, rule, periodic)
    if rule == "decimate" or not (x.is_cpu and x.is_floating_point()) or not y.sum().isnan():
        return y
    missing = x.isnan()
    weights = resample_complete((~missing).to(x.dtype), grid, rule, periodic)
    means = resample_complete(x.masked_fill(missing, 0), grid, rule, periodic) / weights
    # A cell's rounding must not depend on whether others, far from it, are missing.
    return torch.where(y.isnan(), means.masked_fill(weights < LEAST_WEIGHT, math.nan), y)


def interpolate(x: Tensor, grid: Grid, periodic: Sequence[int] = ()) -> Tensor:
    """Return a batch of floats on a finer `grid`, by linear interpolation. It can be exported."""
    dims = len(grid)
    if periodic or dims not in LINEAR_MODES or x.ndim != dims + 2 or x.is_complex():
        return resample_complete(x, grid, "antialias", periodic)
    return (
        x if tuple(x.shape[2:]) == tuple(grid) else F.interpolate(x, grid, mode=LINEAR_MODES[dims])
    )


def resample_complete(
    x: Tensor, grid: Grid, rule: Rule = "antialias", periodic: Sequence[int] = ()
) -> Tensor:
    """Do as `resample` does, for values with no missing cells. It can be exported."""
    if x.is_complex():
        parts = (resample_complete(part, grid, rule, periodic) for part in (x.real, x.imag))
        return torch.complex(*parts)
    if tuple(x.shape[x.ndim - len(grid) :]) == tuple(grid):
        return x
    if rule != "decimate":
        if x.dtype in (torch.float16, torch.bfloat16):
            return resample_complete(x.float(), grid, rule, periodic).to(x.dtype)
        native = rule == "antialias" and x.dtype == torch.uint8 and x.device.type == "cpu"
        if not (native or x.is_floating_point()):
            x = x.float()
    if rule == "antialias" and periodic:
        y = x if x.is_floating_point() else x.float()
        for axis in periodic:
            y = _wrapped_triangle(y, x.ndim - len(grid) + axis, grid[axis])
        y = resample_complete(y, grid)
        return y if x.is_floating_point() else y.round().to(x.dtype)
    if rule == "antialias":
        return _antialias(x, grid)
    along = _mean if rule == "mean" else _decimate
    for axis, edge in enumerate(grid, x.ndim - len(grid)):
        if x.shape[axis] != edge:
            x = along(x, axis, edge)
    return x


def _antialias(x: Tensor, grid: Grid) -> Tensor:
    # torch filters only images, so each pass folds the other axes away. The last two axes go in
    # one pass, and a batch of images keeps its layout, since that is torch's vectorised case.
    pair = grid[-2:] if len(grid) > 1 else (1, *grid)
    lead = x.shape[: x.ndim - min(len(grid), 2)]
    if not (x.ndim == 4 and len(grid) == 2):
        x = x.reshape(math.prod(lead), 1, -1, x.shape[-1])
    x = _filter_images(x, pair).reshape(*lead, *grid[-2:])
    for axis, edge in enumerate(grid[:-2], x.ndim - len(grid)):
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        folded = x.reshape(math.prod(before), 1, x.shape[axis], -1)
        x = _filter_images(folded, (edge, folded.shape[-1])).reshape(*before, edge, *after)
    return x


def _wrapped_triangle(x: Tensor, axis: int, edge: int) -> Tensor:
    if (old := x.shape[axis]) == edge:
        return x
    reach = max(1.0, old / edge)
    centres = (torch.arange(edge, dtype=torch.float64, device="cpu") + 0.5) * old / edge - 0.5
    offsets = torch.arange(1 - math.ceil(reach), math.ceil(reach) + 1, device="cpu")
    cells = centres.floor().long() + offsets[:, None]
    weights = (1 - (cells - centres).abs() / reach).clamp(min=0)
    weights = (weights / weights.sum(0)).to(x.dtype).view(*cells.shape, *[1] * (x.ndim - axis - 1))
    taps = zip(
        *(t.to(x.device, non_blocking=not x.is_mps) for t in (cells % old, weights)), strict=True
    )
    return reduce(Tensor.add_, (x.index_select(axis, index) * weight for index, weight in taps))


def _filter_images(x: Tensor, grid: Grid) -> Tensor:
    height, width = grid
    if width == 1 and height != x.shape[2]:
        # torch filters a single column wrongly, so turn it into a row.
        row = _filter_images(x, (x.shape[2], 1)).reshape(*x.shape[:2], 1, -1)
        return F.interpolate(row, (1, height), mode="bilinear", antialias=True).transpose(2, 3)
    return F.interpolate(x, grid, mode="bilinear", antialias=True)


def _mean(x: Tensor, axis: int, edge: int) -> Tensor:
    old = x.shape[axis]
    if old % edge == 0:
        blocks = torch.unflatten(x, axis, (edge, old // edge))
        if old // edge > SHORT_BLOCK:
            return blocks.mean(axis + 1)
        first, second, *rest = blocks.unbind(axis + 1)
        return reduce(Tensor.add_, rest, first + second).div_(old // edge)
    # Lengths are in units of 1 / (old * edge), in which every cell boundary is a whole number.
    starts = torch.arange(edge, device=x.device) * old
    shape = (edge,) + (1,) * (x.ndim - axis - 1)

    def part(offset: int) -> Tensor:
        cells = starts // edge + offset
        overlap = ((cells + 1) * edge).minimum(starts + old) - (cells * edge).maximum(starts)
        weights = overlap.clamp(min=0).to(x.dtype).view(shape) / old
        return x.index_select(axis, cells.clamp(max=old - 1)).mul_(weights)

    most_covered = math.ceil((old + edge - math.gcd(old, edge)) / edge)
    return reduce(Tensor.add_, map(part, range(most_covered)))


def _cells_under(old: int, edge: int, device: torch.device, takes_earlier: bool = False) -> Tensor:
    """Return which of `old` cells lies under the centre of each of `edge` new ones."""
    return ((2 * torch.arange(edge, device=device) + 1) * old - int(takes_earlier)) // (2 * edge)


def _decimate(x: Tensor, axis: int, edge: int, takes_earlier: bool = False) -> Tensor:
    return x[(slice(None),) * axis + (_cells_under(x.shape[axis], edge, x.device, takes_earlier),)]


def _alternate(x: Tensor, grid: Grid) -> Tensor:
    # Each axis's choice alternates along the next axis that changes, so that all of a centre's
    # neighbours get their turn.
    edges = dict(enumerate(grid, x.ndim - len(grid)))
    axes = [axis for axis, edge in edges.items() if x.shape[axis] != edge]
    for axis, along in zip(axes, axes[1:] + axes[:1], strict=True):
        earlier, later = (_decimate(x, axis, edges[axis], flag) for flag in (True, False))
        is_odd = _cells_under(edges[along], later.shape[along], x.device) % 2 == 1
        x = torch.where(is_odd.view(-1, *[1] * (x.ndim - along - 1)), earlier, later)
    return x
