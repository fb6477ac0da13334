import pytest
from helpers import bright_or_dark, events, fit, pooled, stripes

import coarsefine as cf
from coarsefine.training.inspection import WORST


def test_the_report_says_when_a_coarser_grid_was_enough(tmp_path):
    how = {"steps": 200, "lr": 1e-2, "evaluations": 4}
    fit(pooled(), bright_or_dark(), bright_or_dark(seed=1), out=tmp_path / "easy", **how)
    assert "already reached the final quality" in (tmp_path / "easy/report.html").read_text()
    method = cf.Progressive([2], shares=[1, 3])
    fit(pooled(), stripes(64, 0), stripes(64, 1), method=method, out=tmp_path / "fine", **how)
    assert "already reached" not in (tmp_path / "fine/report.html").read_text()


@pytest.mark.parametrize("grid", [(3000,), (16, 16, 16)])
def test_the_report_shows_signals_and_volumes(grid, tmp_path):
    metrics = {"<b>$x^$": lambda out, y: 0.5}
    fit(
        pooled(len(grid)),
        bright_or_dark(8, grid),
        method="progressive",
        steps=5,
        out=tmp_path,
        metrics=metrics,
    )
    page = (tmp_path / "report.html").read_text()
    assert page.count("<figure>") == len(events(tmp_path, "start")[0]["plan"]) + WORST > 1 + WORST
    assert "&lt;b&gt;$x^$" in page
