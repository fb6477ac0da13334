"""Ends a model's training with its batch norm frozen.

Batch norm shifts and scales each prediction by what else is in its batch. That noise sets a floor
on the error of a quantity, and the running statistics do not have it. Label maps lost quality with
frozen batch norm, so classes keep theirs.
"""

import math
from dataclasses import replace

from coarsefine.methods.auto import constants
from coarsefine.methods.auto.decision import Decision
from coarsefine.planning.fingerprint import Fingerprint
from coarsefine.plans import Plan, Stage


def added_to(decision: Decision, found: Fingerprint) -> Decision:
    """Return the decision with the model's last stage in two, if it has steps enough."""
    stages, last = list(decision.stages), Plan(decision.stages).final
    index, share = stages.index(last), constants.FROZEN_NORMS_SHARE * last.share

    def steps(stage: Stage) -> float:
        return stage.share * found.pace.steps(math.prod(stage.level.shape), stage.batch_size)

    frozen = constants.FROZEN_NORMS_SHARE * steps(last)
    before = sum(map(steps, stages[: index + 1])) - frozen
    if before < constants.STEPS_BEFORE_FREEZING or frozen < constants.FROZEN_NORMS_STEPS:
        return decision
    if any(stage.reviewed for stage in stages) and not stages[-1].is_fallback:
        # A failed review moves to the last stage, which must not be the frozen one.
        stages.append(replace(last, share=1.0, is_fallback=True))
    stages[index : index + 1] = (
        replace(last, share=last.share - share),
        replace(last, share=share, freezes_norms=True),
    )
    reason = "Batch norm is frozen at the end, since each batch's own statistics add noise."
    return decision._replace(stages=stages, reasons=[*decision.reasons, reason])
