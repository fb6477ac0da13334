"""When a run gives up its coarse stages."""

import pytest
import torch
from helpers import assert_same, bright_or_dark, events, fit, grids, pooled, stripes, weights
from torch import nn

from coarsefine.training.reviews import Finding

LONG = {"steps": 1100, "batch_size": 8, "lr": 1e-2, "evaluations": 1}


def decisions(folder):
    return [(event["step"], event["text"]) for event in events(folder, "decision")]


def test_coarse_grids_that_teach_are_kept(tmp_path):
    run = fit(pooled(), bright_or_dark(), bright_or_dark(seed=1), out=tmp_path, **LONG)
    assert [grid[0] for grid in grids(run)] == [8, 12, 16, 24, 32]
    assert {event["to_full"] for event in events(tmp_path, "decision")} == {False}


def test_a_grid_that_teaches_nothing_is_given_up(tmp_path):
    run = fit(pooled(), stripes(64, 0), stripes(128, 1), out=tmp_path, **LONG)
    assert grids(run) == [(8, 8), (32, 32)]
    assert [stage["steps"] for stage in run.summary["stages"]] == [50, 1050]
    assert run.metrics["accuracy"] > 0.95
    assert "8×8 has taught nothing" in (tmp_path / "report.html").read_text()


def test_a_handover_that_loses_what_was_learned_ends_the_ladder(tmp_path):
    class Fickle(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.shape[-1] == 8 else -x)

    run = fit(Fickle(*pooled()), bright_or_dark(), bright_or_dark(seed=1), out=tmp_path, **LONG)
    [(_, text)] = decisions(tmp_path)
    assert "from 8×8 to 12×12 loses what was learned" in text
    assert grids(run) == [(8, 8), (32, 32)]
    assert run.metrics["accuracy"] == 1


@pytest.mark.parametrize("last", [49, 50])
def test_a_resumed_run_repeats_the_decision(tmp_path, last):
    data, how = (stripes(64, 0), stripes(128, 1)), LONG
    fit(whole := pooled(), *data, out=tmp_path / "a", **how)

    class Stop(Exception):
        pass

    class Stopping(torch.optim.AdamW):
        def step(self):
            if int(next(iter(self.state.values()), {"step": 0})["step"]) == last:
                raise Stop
            super().step()

    def adam(kind):
        return lambda parameters: kind(
            parameters, 1e-2, (0.8, 0.999), weight_decay=0.05, fused=True
        )

    Stopping.__name__ = "AdamW"
    with pytest.raises(Stop):
        fit(
            pooled(),
            *data,
            out=tmp_path / "b",
            optimizer=adam(Stopping),
            checkpoint_seconds=0,
            **how,
        )
    fit(resumed := pooled(), *data, out=tmp_path / "b", resume=True, **how)
    assert decisions(tmp_path / "a") == decisions(tmp_path / "b")
    assert_same(weights(whole), weights(resumed))


def test_the_gain_is_measured_from_the_constant_guess():
    """A least-squares predictor that explains 0.6 of the variance, and 0.3 at the next level."""
    generator = torch.Generator().manual_seed(0)
    a, b, rest = (
        torch.randn(3, 8, 100_000, generator=generator)
        * torch.tensor([0.3, 0.3, 0.4]).sqrt()[:, None, None]
    )
    y = a + b + rest
    pairs = (a + b, y), (a + b, y.roll(1, 1)), (a, y)
    found = Finding(*((guess - truth).square().mean(1).tolist() for guess, truth in pairs))
    assert found.retained_share == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("batch_size", [8, 32])
@pytest.mark.parametrize("brightness", [0, 1])
def test_a_rare_class_is_judged_by_the_batches_that_have_it(brightness, batch_size):
    def data(count):
        labels = (torch.arange(count) % 34 == 0).long()
        return torch.randn(count, 1, 32, 32) + brightness * labels.view(-1, 1, 1, 1), labels

    def stop(event):
        if event["event"] == "decision":
            raise KeyError(event["to_full"])

    with pytest.raises(KeyError, match=str(not brightness)):
        fit(pooled(), data(2040), data(340), callbacks=[stop], **LONG | {"batch_size": batch_size})
