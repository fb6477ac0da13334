"""The plan for one class or vector a sample: a ladder of grids, up to the finest that pays."""

import math
from collections.abc import Sequence
from dataclasses import replace

from coarsefine.errors import format_shape
from coarsefine.methods.auto import constants
from coarsefine.methods.auto.decision import Decision
from coarsefine.methods.common.levels import worthwhile_stages
from coarsefine.planning.fingerprint import Candidate, SampleFingerprint
from coarsefine.planning.pace import FEWEST_BATCHES
from coarsefine.plans import Stage


def choose_grid(found: SampleFingerprint) -> tuple[Candidate, str]:
    """Return the finest grid that the budget is large enough to make use of, and why."""
    pace, chosen = found.pace, found.candidates[0]
    if len(found.full.grid) == 1:
        return chosen, "halving a signal saves little, and blurs its spikes"
    smallest = constants.SMALLEST_FINAL_EDGE
    is_image = len(found.full.grid) == 2 and not found.is_dense
    stride = min(found.stride, constants.LONGEST_STRIDE) if is_image else 1
    for coarser in found.candidates[1:]:
        cells = math.prod(chosen.level.grid)
        size = pace.best_batch(cells)
        samples = size * pace.steps(cells, size)
        # Under a budget of steps every grid gets as many samples, but a finer one needs more.
        needed = constants.ENOUGH_SAMPLES * (1 if pace.budget.timed else cells / smallest**2 / 2)
        if samples >= needed:
            return chosen, f"the budget buys enough samples there, {samples:,.0f}"
        if max(coarser.level.grid) < smallest:
            break
        if max(coarser.level.grid) < constants.SMALLEST_DEEPEST_MAP * stride:
            return chosen, "on a coarser one the model's deepest map would have too few cells"
        if coarser.kept[0] < constants.LEAST_KEPT:
            return chosen, f"a coarser one loses {1 - coarser.kept[0]:.0%} of the {found.measure}"
        if len(worthwhile_stages([(coarser.level, 1), (chosen.level, 1)], pace)) == 1:
            return chosen, "a coarser one is hardly cheaper"
        chosen = coarser
    return chosen, "a coarser one would have too few cells"


def plan(found: SampleFingerprint, last: Candidate, why: str) -> Decision:
    """Return a ladder that ends on the grid `last`."""
    reasons: list[str] = []
    fallback = worthwhile_stages([(found.full, 1.0)], found.pace)[0]
    share_of_cells = last.level.work_units(found.full.grid)
    if found.is_dense:  # Few samples are enough, so half of the saving goes to more steps.
        share_of_cells = math.sqrt(share_of_cells)
    found = replace(found, pace=found.pace.with_smaller_samples(share_of_cells))
    stages = _ladder(found, last, reasons)
    if any(stage.batch_size > found.pace.batch_size for stage in stages):
        sizes = ", ".join(f"{s.batch_size} at {format_shape(s.level.grid)}" for s in stages)
        reasons.append(
            f"Batches of {sizes}: smaller ones would be noisy, or not repay a step's fixed cost."
        )
    if any(stage.lr_factor > 1 for stage in stages):
        reasons.append("The largest batches get a higher learning rate, of up to double.")
    if found.later_layers and not found.continues_a_run:
        stages = _for_fine_tuning(found, stages, reasons)
    stages = [replace(stage, scored=stage.level == last.level != found.full) for stage in stages]
    if (stages[-1].scored or stages[-1].trained) and any(stage.reviewed for stage in stages):
        stages.append(replace(fallback, is_fallback=True))
    return Decision(stages, last, why, reasons)


def _ladder(found: SampleFingerprint, last: Candidate, reasons: list[str]) -> list[Stage]:
    pace, alone = found.pace, worthwhile_stages([(last.level, 1.0)], found.pace)
    if found.continues_a_run or not found.follows_grid:
        return alone
    steps = pace.steps(math.prod(last.level.grid), alone[0].batch_size)
    refitting = constants.REFIT_STEPS / steps if found.pools_values else 0.0
    if refitting > constants.MOST_REFIT_SHARE:
        reasons.append(
            f"No coarser grids first: the budget buys {steps:,.0f} steps, and most would go to "
            "fitting the outputs to the last grid again."
        )
        return alone
    is_short = pace.budget.timed and steps * alone[0].batch_size < constants.LADDER_SAMPLES
    rungs = _ending_with(constants.HALVINGS if is_short else constants.LADDER, refitting)
    usable = [one for one in found.candidates if one.factor >= last.factor]

    def nearest(factor: float) -> Candidate:
        return min(usable, key=lambda one: abs(math.log(one.factor / last.factor / factor)))

    # Under a budget of steps, larger batches would use up what the coarse grids save, and under one
    # of epochs they would leave fewer steps.
    most = pace.epoch_size // FEWEST_BATCHES if pace.budget.timed else 0
    proposed = [(nearest(factor).level, share) for factor, share in rungs]
    stages = worthwhile_stages(proposed, pace, min(constants.COARSE_BATCH, most))
    if len(stages) == 1:
        return alone

    def cost(stage: Stage) -> float:
        size = stage.batch_size
        return pace.cost(size * math.prod(stage.level.grid), size) / size

    gain = sum(stage.share * cost(stages[-1]) / cost(stage) for stage in stages)
    coarsest = next(one for one in usable if one.level == stages[0].level)
    kept = coarsest.kept[0] / last.kept[0]
    if gain < constants.AMPLE_GAIN and kept < constants.SMOOTH and not found.is_pretrained:
        reasons.append(
            f"No coarser grids first: they would give {gain:.1f} times the samples, and "
            f"{format_shape(coarsest.level.grid)} loses {1 - kept:.0%} of the {found.measure}."
        )
        return alone
    costs = ", ".join(f"{cost(stage) / cost(stages[-1]):.0%}" for stage in stages[:-1])
    reasons.append(f"Coarser grids first: a sample there costs {costs} of one on the last.")
    return [*(replace(stage, reviewed=found.can_review) for stage in stages[:-1]), stages[-1]]


def _ending_with(rungs: Sequence[tuple[float, float]], least: float) -> list[tuple[float, float]]:
    """Return the factors and shares with at least this share on the last rung."""
    *coarse, (factor, share) = rungs
    last = max(share, least)
    return [*((one, part * (1 - last) / (1 - share)) for one, part in coarse), (factor, last)]


def _for_fine_tuning(
    found: SampleFingerprint, stages: list[Stage], reasons: list[str]
) -> list[Stage]:
    """Train the last layer alone, and then all but the early layers."""
    first, last = stages[0], stages[-1]
    steps = found.pace.steps(math.prod(first.level.grid), first.batch_size)
    head = replace(
        first,
        share=min(constants.HEAD_SHARE, constants.HEAD_STEPS / steps),
        lr_factor=min(10, max(1, constants.HEAD_LR / found.lr)),
        trained=found.last_layer,
        reviewed=False,
    )
    reasons.append(
        "The model is pretrained, so its last layer learns alone at first, and then its early "
        "layers stay frozen, which saves their backward pass."
    )
    rest = [
        replace(s, share=s.share * (1 - head.share), trained=found.later_layers) for s in stages
    ]
    if found.pace.steps(math.prod(last.level.grid), last.batch_size) < 10 * constants.HEAD_STEPS:
        return [head, *rest]
    reasons.append("The budget is long, so all layers learn at the end.")
    return [head, *rest, replace(last, share=constants.HEAD_SHARE)]
