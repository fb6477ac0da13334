"""Late in a run from scratch the early layers have settled, and their backward pass is saved."""

from dataclasses import replace
from itertools import accumulate

from coarsefine.plan import Plan
from coarsefine.planning.probe import Probe

SETTLED = 0.55
"""Stages that begin after this share of the budget leave the early layers as they are."""
FEWEST_STEPS = 100
"""In a budget that buys fewer steps at full resolution they are still learning fast."""
CLOSING_SHARE = 0.02


def with_settled_layers(probe: Probe, plan: Plan) -> Plan:
    """Return `plan` with the early layers frozen in its late stages.

    A short stage with all layers closes it. A review that gives up the coarse stages moves to that
    one, and so freezes nothing.
    """
    begins = [0.0, *accumulate(stage.share for stage in plan[:-1])]
    if begins[-1] < SETTLED or probe.affordable_steps() < FEWEST_STEPS:
        return plan
    if (later := probe.freezing.later_layers(plan[0].level)) is None:
        return plan
    stages = [
        replace(stage, trained=later) if begin >= SETTLED else stage
        for stage, begin in zip(plan, begins, strict=True)
    ]
    stages[-1] = replace(stages[-1], share=plan[-1].share - CLOSING_SHARE)
    first = min(begin for begin in begins if begin >= SETTLED)
    probe.reasons.append(
        f"The early layers are frozen after {first:.0%} of the budget, which saves their backward "
        "pass where it costs most."
    )
    return Plan([*stages, replace(plan[-1], share=CLOSING_SHARE)])
