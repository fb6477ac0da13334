"""Stages for a pretrained model: its last layer alone, and then all but its early layers."""

from dataclasses import replace

from coarsefine.plan import Plan
from coarsefine.planning.probe import Probe

HEAD_STEPS, MOST_HEAD_SHARE = 50, 0.25
"""The last layer learns alone for this many steps, or this share of the budget if that is less."""
HEAD_STEP_COST = 0.3
"""Such a step has almost no backward pass, and costs this share of an ordinary one."""
HEAD_LR, MOST_HEAD_FACTOR = 1e-2, 10
"""Its learning rate is raised towards this one, by at most this factor."""
LONG_RUN_STEPS, UNFROZEN_SHARE = 500, 0.25
"""A budget that buys this many steps ends with all layers, which other kinds of data may need."""


def with_frozen_layers(probe: Probe, plan: Plan) -> Plan:
    """Return `plan` with its early layers frozen, after a stage that trains only the last layer."""
    if (layers := probe.freezing.last_and_later_layers(plan[0].level)) is None:
        return plan
    last_layer, later = layers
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
