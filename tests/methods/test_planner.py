"""The planner as a pure function: plans for fingerprints that are written out by hand."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coarsefine.config.budget import Budget
from coarsefine.grids.level import Level
from coarsefine.methods.auto import decide
from coarsefine.planning.candidates import map_levels, sample_levels
from coarsefine.planning.fingerprint import Candidate, MapFingerprint, SampleFingerprint
from coarsefine.planning.pace import NOISE_BATCHES, Pace
from coarsefine.plans import Plan

COMMON = {"can_review": True, "is_pretrained": False, "continues_a_run": False}
COMMON["has_noisy_norms"] = False


def pace(seconds, fixed=0.015, each=1e-6, batch_size=2):
    return Pace(fixed, each, batch_size, True, True, 10_000, Budget("seconds", seconds))


def of_maps(widths, seconds=30, grid=(1024, 1024), spacing=None, **changes):
    """Each class has structures of one of the `widths`, and loses more the nearer a cell comes."""
    full, spacing = Level(grid, grid), spacing or (1.0,) * len(grid)
    coarse = [
        Candidate(factor, level, tuple(max(0, 1 - factor / (2 * width)) for width in widths))
        for factor, level in map_levels(full, grid, spacing).items()
    ]
    fields = {"has_classes": True, "is_restoration": False, "is_patched": False, "view": 64}
    fields["sees_all"] = changes.get("view", 64) is None
    fields |= {"extent": grid, "spacing": spacing, "takes_windows": True, "can_refine": True}
    fields |= {"must_stay_full": None, "layout": 0.0, "passes": 1, "pace": pace(seconds)}
    fields["kept_axes"] = ()
    candidates = Candidate(1.0, full, (1.0,) * len(widths)), *coarse
    return MapFingerprint(candidates, **COMMON | fields | changes)


def of_samples(grid, seconds, each=2e-7):
    levels = sample_levels(grid, None).items()
    coarse = [Candidate(factor, level, (1 - factor / 100,)) for factor, level in levels]
    fields = {"lr": 0.01, "follows_grid": True, "last_layer": (), "later_layers": ()}
    fields |= {"must_stay_full": None, "pace": pace(seconds, 0.005, each, 32)}
    return SampleFingerprint((Candidate(1.0, Level(grid), (1.0,)), *coarse), **COMMON | fields)


def outline(found, resolution="auto"):
    """Return the model's factor, and whether a refiner follows."""
    decision = decide(found, resolution)
    return decision.grid.factor, any(stage.refines for stage in decision.stages)


@pytest.mark.parametrize(("seconds", "stages"), [(1000, 1), (4000, 5), (40_000, 5)])
def test_pooled_quantities_get_a_hundred_steps_on_the_last_grid_or_no_ladder(seconds, stages):
    found = replace(of_samples((128,) * 3, seconds), pools_values=True)
    plan = Plan(decide(found, "full").stages).intended
    steps = plan[-1].share * found.pace.steps(128**3, plan[-1].batch_size)
    assert len(plan) == stages and (stages == 1 or steps > 99.9)


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize(("samples", "edges"), [(1000, [16, 32, 64]), (4000, [16, 24, 32, 48, 64])])
def test_the_ladder_has_more_grids_if_the_budget_buys_samples_enough(axes, samples, edges):
    found = of_samples((64,) * axes, seconds=samples, each=1 / 64**axes)
    stages = Plan(decide(found, "full").stages).intended
    assert [stage.level.grid[0] for stage in stages] == edges


@pytest.mark.parametrize(
    ("grid", "unit", "sizes"),
    [
        ((64, 64, 64), "seconds", [16, 16, 4]),
        ((4096,), "seconds", [16, 8, 4]),
        ((64, 64, 64), "steps", [4, 4, 4, 4, 4]),
    ],
)
def test_a_batch_that_is_small_on_the_last_grid_is_larger_on_the_coarser_ones(grid, unit, sizes):
    slow = replace(pace(1, 0, 1e-3 / math.prod(grid), 4), budget=Budget(unit, 1))
    stages = Plan(decide(replace(of_samples(grid, 1), pace=slow), "full").stages).intended
    assert [stage.batch_size for stage in stages] == sizes
    assert {stage.lr_factor for stage in stages} == {1}


@pytest.mark.parametrize(
    ("changes", "largest"),
    [({"epoch_size": 64}, 8), ({"may_change_batch": False}, 4), ({"fixed": 0.1}, 64)],
)
def test_coarse_batches_keep_to_the_limits_of_any_batch(changes, largest):
    limited = replace(pace(100, 0, 0.1 / 64**3, 4), **changes)
    stages = decide(replace(of_samples((64,) * 3, 1), pace=limited), "full").stages
    assert 4 <= max(stage.batch_size for stage in stages) <= largest


@pytest.mark.parametrize(("stride", "edge"), [(4, 112), (16, 112), (32, 160), (224, 160)])
def test_the_last_grid_leaves_the_deepest_map_five_cells(stride, edge):
    found = replace(of_samples((224, 224), seconds=30), stride=stride)
    assert decide(found, "auto").grid.level.grid == (edge, edge)


@pytest.mark.parametrize(("steps", "frozen"), [(100, [False]), (140, [False, True])])
def test_batch_norm_is_frozen_only_once_the_weights_have_settled(steps, frozen):
    found = replace(of_samples((64,), 30), has_noisy_norms=True, follows_grid=False)
    found = replace(found, pace=replace(found.pace, budget=Budget("steps", steps)))
    assert [stage.freezes_norms for stage in decide(found, "full").stages] == frozen


@pytest.mark.parametrize("grid", [(32, 32), (256, 256)])
@pytest.mark.parametrize(("seconds", "size"), [(0.1, 2), (44, 4), (100, 8)])
def test_a_restoration_gets_smaller_batches_if_it_would_take_few_steps(grid, seconds, size):
    costly = pace(seconds, each=5e-5, batch_size=16)
    (stage,) = decide(of_maps([3], grid=grid, is_restoration=True, pace=costly), "full").stages
    assert (stage.level.shape, stage.batch_size) == ((32, 32), size)


def test_a_volume_may_end_coarse_whatever_its_stride():
    assert decide(replace(of_samples((192,) * 3, 600), stride=32), "auto").grid.factor == 2


def test_large_structures_stay_coarse_and_thin_ones_do_not():
    assert outline(of_maps([150])) == (8, False)
    assert outline(of_maps([3])) == (1, False)
    assert outline(of_maps([150]), "full") == (1, False)


def test_large_and_thin_structures_together_get_a_coarse_model_and_a_refiner():
    decision = decide(of_maps([300, 3], seconds=90), "auto")
    coarse, refining = Plan(decision.stages).intended
    assert (coarse.level.grid, refining.level.grid) == ((64, 64), (1024, 1024))
    assert coarse.scored and refining.refines


def test_a_longer_budget_gives_the_refiner_a_larger_share():
    def share(seconds):
        stages = decide(of_maps([150], seconds), "auto").stages
        return sum(stage.share for stage in stages if stage.refines)

    assert share(30) == 0 < share(150) < share(3000)


def test_a_long_budget_adds_a_refiner_and_leaves_a_deep_model_on_its_grid():
    plans = [outline(of_maps([150], seconds, view=600)) for seconds in (30, 30_000)]
    assert plans == [(8, False), (8, True)]


@pytest.mark.parametrize("is_patched", [False, True])
def test_label_maps_go_no_coarser_than_the_grid_on_which_the_model_sees_them_whole(is_patched):
    (stage,) = Plan(decide(of_maps([600], is_patched=is_patched), "auto").stages).intended
    assert stage.level.shape == stage.level.grid == (64, 64)
    assert outline(of_maps([600], grid=(64, 64)))[0] == 1


def test_samples_with_no_layout_get_the_grid_that_holds_every_class():
    assert outline(of_maps([600, 60, 60])) == (4, False)


def test_a_shared_layout_is_worth_the_loss_of_a_few_thin_classes():
    scenes = of_maps([100] * 9 + [2], grid=(192, 256))
    assert outline(scenes) == (1, False)
    assert outline(replace(scenes, layout=0.5)) == (4, False)


def test_a_class_that_the_grid_cannot_hold_gets_a_refiner_under_any_budget():
    assert outline(of_maps([600, 3], seconds=5)) == (16, True)


def test_a_model_that_sees_all_its_input_ends_on_samples_as_large_as_it_can_afford():
    def last(seconds):
        return decide(of_maps([3], seconds, view=None), "full").stages[-1]

    assert last(10_000).level.window is None
    assert 0.3 * 30 / pace(30).cost(last(30).batch_size * math.prod(last(30).level.shape)) >= 50
    assert min(last(30).level.shape) > 200
    slow = of_maps([3], grid=(128, 128), view=None, pace=pace(30, each=4e-6, batch_size=8))
    assert decide(slow, "full").stages[-1].batch_size == 2


def test_thick_slices_are_coarsened_last():
    full = Level((256, 256, 64), (256, 256, 64))
    grids = [level.grid for level in map_levels(full, full.grid, (1, 1, 4)).values()]
    assert grids == [(128, 128, 64), (64, 64, 64), (32, 32, 32)]


def test_images_end_on_a_finer_grid_the_longer_the_budget():
    edges = [decide(of_samples((320, 320), s), "auto").grid.level.grid[0] for s in (30, 700, 3000)]
    assert edges == [112, 160, 320]


@pytest.mark.parametrize("grid", [(64, 64), (64, 64, 64), (100_000,)])
def test_small_images_and_volumes_and_all_signals_end_on_the_full_grid(grid):
    assert decide(of_samples(grid, 10), "auto").grid.factor == 1


@given(
    st.lists(st.floats(1, 500), min_size=1, max_size=4),
    st.floats(1, 1e5),
    st.lists(st.integers(8, 600), min_size=1, max_size=3),
    st.sampled_from([None, 10, 64, 300]),
    st.booleans(),
    st.integers(1, 4),
)
def test_every_plan_for_maps_can_be_carried_out(widths, seconds, grid, view, has_classes, passes):
    found = of_maps(widths, seconds, tuple(grid), view=view, has_classes=has_classes, passes=passes)
    found = replace(found, pace=replace(found.pace, batch_size=2 * passes))
    stages = decide(found, "auto").stages
    assert sum(stage.share for stage in stages if not stage.is_fallback) == pytest.approx(1)
    for stage in stages:
        assert stage.batch_size % passes == 0
        assert all(map(int.__le__, stage.level.shape, stage.level.grid))
        assert stage.level.grid == tuple(grid) or stage.scored or stage.refines
    assert len({stage.level.grid for stage in stages if stage.scored}) <= 1


@given(st.floats(1e-3, 0.1), st.floats(1e-8, 1e-6), st.integers(64, 4096))
def test_the_batch_is_the_power_of_two_that_trains_soonest(fixed, each, cells):
    rule = pace(1e9, fixed, each, batch_size=32)

    def seconds_to_train(size):
        return (1 + NOISE_BATCHES * 32 / size) * (fixed + each * cells * size)

    best = min(seconds_to_train(32 * 2**n) for n in range(5))
    assert math.isclose(seconds_to_train(rule.best_batch(cells)), best)


def test_a_batch_that_was_given_or_would_leave_few_steps_does_not_grow():
    rule = pace(1000, fixed=0.1, batch_size=32)
    assert rule.best_batch(64) > 32
    assert replace(rule, may_change_batch=False).best_batch(64) == 32
    assert replace(rule, budget=Budget("seconds", 10)).best_batch(64) == 32
