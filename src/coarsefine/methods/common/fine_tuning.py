"""Stages for a pretrained model: its last layer alone, and then all but its early layers."""

from dataclasses import replace

from coarsefine.plan import Plan
from coarsefine.planning.probe import Probe

EARLY_WEIGHTS = 0.1
"""The first layers of a CNN hold this share of its weights, and do about half of its work."""
HEAD_STEPS, MOST_HEAD_SHARE, HEAD_STEP_COST = 50, 0.25, 0.3
HEAD_LR, MOST_HEAD_FACTOR = 1e-2, 10
LONG_RUN_STEPS, UNFROZEN_SHARE = 500, 0.25
"""A budget that buys this many steps ends with all layers, which other kinds of data may need."""


def with_frozen_layers(probe: Probe, plan: Plan) -> Plan:
    """Return `plan` with its early layers frozen, after a stage that trains only the last layer."""
    later, last_layer = probe.later_parameters(EARLY_WEIGHTS), probe.last_layer()
    if not later or set(later) <= set(last_layer):
        return plan
    steps = probe.affordable_steps()
    head_steps = steps / HEAD_STEP_COST if probe.budget.timed else steps
    head = replace(
        plan[0],
        share=min(MOST_HEAD_SHARE, HEAD_STEPS / head_steps),
        lr_factor=min(MOST_HEAD_FACTOR, max(1, HEAD_LR / probe.lr)),
        trained=last_layer,
        reviewed=False,
    )
    probe.reasons.append(
        "The model is pretrained, so its last layer learns alone at first, and then its early "
        "layers stay frozen, which saves their backward pass."
    )
    ending = []
    if steps >= LONG_RUN_STEPS:
        ending = [replace(plan[-1], share=UNFROZEN_SHARE)]
        probe.reasons.append("The budget is long, so all layers learn at the end.")
    rest = 1 - sum(stage.share for stage in (head, *ending))
    frozen = [replace(stage, share=rest * stage.share, trained=later) for stage in plan]
    return Plan([head, *frozen, *ending])
