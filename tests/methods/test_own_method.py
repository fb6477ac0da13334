"""A method of the user's own, through the public names alone."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    assert_same,
    bright_or_dark,
    dense,
    events,
    fit,
    flat,
    grids,
    pooled,
    waves,
    weights,
)

import coarsefine as cf

DATA = bright_or_dark()


@dataclass
class Halves:
    share: float = 0.5

    def plan(self, probe):
        half = probe.nearest([edge // 2 for edge in probe.full.grid])
        probe.reasons.append(f"A step at half size costs {probe.cost(half):.0%}.")
        coarse = cf.Stage(half, self.share, probe.batch_size)
        return cf.Plan([coarse, cf.Stage(probe.full, 1 - self.share, probe.batch_size)])


class Planned:
    """Not a dataclass, and with an option that cannot be stored."""

    def __init__(self, make_stages, label="mine"):
        self.make_stages, self.label, self.calls = make_stages, label, 0

    def plan(self, probe):
        self.calls += 1
        return self.make_stages(probe)


def test_it_trains_exactly_as_the_built_in_method_with_the_same_plan(tmp_path):
    run = fit(own := flat(), DATA, steps=10, method=Halves(), out=tmp_path)
    fit(built_in := flat(), DATA, steps=10, method=cf.Progressive([2]))
    assert_same(weights(own), weights(built_in))
    assert run.summary["method"] == {"name": "Halves", "share": 0.5}
    assert events(tmp_path, "start")[0]["reasons"][-1] == "A step at half size costs 25%."
    assert "Halves" in (tmp_path / "report.html").read_text()


def test_levels_made_by_hand_get_their_target_grid_and_shares_are_scaled(tmp_path):
    levels = cf.Level([np.int64(16), 16]), cf.Level((32, 32), window=[8, 8]), cf.Level((32, 32))
    method = Planned(lambda probe: [cf.Stage(level, np.float32(2), 4) for level in levels])
    run = fit(dense(outputs=1), (waves(), waves(seed=1)), steps=9, method=method, out=tmp_path)
    assert [stage["steps"] for stage in run.summary["stages"]] == [3, 3, 3]
    assert [stage["window"] for stage in run.summary["stages"]] == [None, [8, 8], None]
    stored = torch.load(tmp_path / "checkpoint.pt")["course"]["plan"]
    assert [stage["level"]["target_grid"] for stage in stored] == [(16, 16), (32, 32), (32, 32)]


def test_a_stage_has_its_own_batch_size_and_learning_rate():
    def train(batch_size, lr, **stage):
        method = Planned(lambda probe: [cf.Stage(probe.full, 1, 6, **stage)])
        fit(model := flat(), DATA, steps=5, method=method, batch_size=batch_size, lr=lr)
        return dict(model.named_parameters())

    assert_same(train(8, 0.01, lr_factor=0.5), train(6, 0.005))


def test_it_resumes_without_planning_again(tmp_path):
    def stop(event):
        if event["event"] == "evaluation":
            raise KeyboardInterrupt

    method, how = Planned(Halves(0.7).plan), {"steps": 10, "evaluations": 2}
    with pytest.raises(KeyboardInterrupt):
        fit(flat(), DATA, method=method, out=tmp_path, checkpoint_seconds=0, callbacks=stop, **how)
    for other, name in ((None, "method"), (Planned(method.make_stages, "new"), "method's label")):
        with pytest.raises(cf.CoarsefineError, match=f"its {name} was"):
            fit(flat(), DATA, method=other or "auto", out=tmp_path, resume=True, **how)
    run = fit(resumed := flat(seed=1), DATA, method=method, out=tmp_path, resume=True, **how)
    assert (method.calls, grids(run)) == (1, [(16, 16), (32, 32)])
    fit(unbroken := flat(), DATA, method=method, **how)
    assert_same(weights(resumed), weights(unbroken))


@pytest.mark.filterwarnings("ignore:Probing took")
def test_compare_takes_it_and_notices_changed_options(tmp_path):
    how = {
        "seconds": 0.1,
        "seeds": 1,
        "tries": [],
        "ladder": [2],
        "progress": False,
        "out": tmp_path,
    }
    result = cf.compare(pooled, DATA, DATA, methods=[Halves()], device="cpu", **how)
    assert list(result.speedups) == ["Halves"]
    [trial] = [trial for trial in result.data["trials"] if trial["arm"] == "Halves"]
    assert tuple(trial["stages"][0]["grid"]) == (16, 16)
    with pytest.raises(cf.CoarsefineError, match="had method Halves"):
        cf.compare(pooled, DATA, DATA, methods=[Halves(0.2)], device="cpu", **how)


def picky():
    """It takes only edges that are multiples of 8."""
    return torch.nn.Sequential(torch.nn.PixelUnshuffle(8), *pooled(channels=64))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda p: None, "one or more stages"),
        (lambda p: [], "one or more stages"),
        (lambda p: cf.Stage(p.full, 1, 4), "one or more stages"),
        (lambda p: [p.full], "one or more stages"),
        (lambda p: [cf.Stage(p.level((12, 12)), 1, 4)], "probe.rejected says why"),
        (lambda p: [cf.Stage(cf.Level((12, 12)), 1, 4)], "12×12, where a step fails.*nearest"),
        (lambda p: [cf.Stage(cf.Level((16,)), 1, 4)], "an edge for each axis of 32×32"),
        (lambda p: [cf.Stage(cf.Level((64, 64)), 1, 4)], "none larger"),
        (lambda p: [cf.Stage(p.full, 0, 4)], "share must be a number above zero"),
        (lambda p: [cf.Stage(p.full, 1, 2.5)], "batch_size must be a whole number"),
        (lambda p: [cf.Stage(p.level((16, 16), "bicubic"), 1, 4)], "rule must be one of"),
        (lambda p: p.cost(cf.Level((16, 16))), "cost needs a level from probe"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_written(stages, message, tmp_path):
    before = weights(model := picky())
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(model, DATA, steps=4, method=Planned(stages), out=tmp_path / "run")
    assert_same(weights(model), before)
    assert not (tmp_path / "run").exists()


def test_a_step_larger_than_the_probes_is_tried_first():
    def scarce(module, given):
        if len(given[0]) > 8:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    (model := flat()).register_forward_pre_hook(scarce)
    method = Planned(lambda probe: [cf.Stage(probe.full, 1, 8), cf.Stage(probe.full, 1, 16)])
    with pytest.raises(cf.CoarsefineError, match="A step of 16 samples fails"):
        fit(model, DATA, steps=4, batch_size=8, method=method)


@pytest.mark.parametrize(
    ("method", "message"), [(Halves, r"Halves\(\)"), (print, r"plan\(probe\)")]
)
def test_what_is_no_method_is_named(method, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(flat(), DATA, steps=4, method=method)


def test_any_object_with_a_plan_will_do():
    run = fit(pooled(), DATA, steps=4, method=SimpleNamespace(plan=Halves().plan))
    assert grids(run) == [(16, 16), (32, 32)]
