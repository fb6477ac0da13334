"""Sliding windows, against one pass over the whole sample."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from coarsefine.grids import sliding
from coarsefine.grids.level import Level
from coarsefine.grids.sliding import SlidingWindows
from coarsefine.grids.windows import blocks

AXES = st.lists(st.tuples(st.integers(1, 20), st.integers(2, 9)), min_size=1, max_size=3)


def joined(windows, apply, cells, grid=None):
    result = torch.full((2, *(grid or windows.output_grid(cells.shape[1:]))), math.nan)
    for place, values in windows.pieces(lambda x: apply(torch.from_numpy(x)), cells, grid):
        result[place] = values
    return result


@given(AXES, st.sampled_from([1, 2**26]))
def test_a_function_of_single_cells_is_reproduced_in_any_pieces(monkeypatch, axes, piece):
    monkeypatch.setattr(sliding, "PIECE_VALUES", piece)
    grid, window = zip(*axes, strict=True)
    cells, seen = torch.randn(2, *grid), []
    windows = SlidingWindows(Level(window), 2)
    found = joined(windows, lambda x: seen.extend(x) or x.sin(), cells.numpy())
    torch.testing.assert_close(found, cells.sin())
    assert {x.shape[1:] for x in seen} == {window}
    assert len(seen) == windows.window_count(grid)


@pytest.mark.parametrize("ratio", [2, 0.5])
def test_an_output_on_another_grid_lines_up(ratio):
    cells, size = torch.randn(2, 22, 30), int(8 * ratio)

    def apply(x):
        return F.interpolate(x, scale_factor=ratio, mode="area")

    found = joined(SlidingWindows(Level((8, 8), (size, size)), 2), apply, cells.numpy())
    torch.testing.assert_close(found, apply(cells[None])[0])


@pytest.mark.parametrize("grid", [(41, 50), (9, 13)])
def test_pieces_are_interpolated_to_another_grid_as_the_whole_would_be(monkeypatch, grid):
    monkeypatch.setattr(sliding, "PIECE_VALUES", 1)
    cells = torch.randn(2, 20, 27)
    found = joined(SlidingWindows(Level((4, 4)), 2), lambda x: x, cells.numpy(), grid)
    expected = F.interpolate(cells[None], grid, mode="bilinear")[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_wrong_values_at_a_windows_border_leave_no_seam():
    def blurred(x):
        return F.avg_pool2d(x, 3, 1, 1)  # Its zero padding darkens the border by a third.

    found = joined(SlidingWindows(Level((32, 32)), 2), blurred, np.ones((2, 104, 104), np.float32))
    assert (found[:, 1:-1, 1:-1] - 1).abs().max() < 0.005


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(20, 500))
def test_blocks_cover_every_cell_once(grid, most):
    counts = np.zeros(grid)
    for block in blocks(tuple(grid), most):
        counts[block] += 1
        assert 0 < counts[block].size <= most
    assert (counts == 1).all()
