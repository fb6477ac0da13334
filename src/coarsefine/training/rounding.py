"""Measures what autocast or TF32 costs a model on its data, and gives it up once that matters.

Rounding that is lost in the loss of an untrained model can be most of the loss of a precise fit, so
it is measured again as training goes on.
"""

from coarsefine.data.batch import Batch
from coarsefine.executors.replica import Replica
from coarsefine.grids.level import Level
from coarsefine.runtime.seeds import reseed

MAX_SHARE = 0.01
"""Rounding may cause up to this share of the model's error."""
CHECKS, MIN_GAP = 20, 25
"""A run measures up to so many times, with at least so many steps in between."""


def is_watched(replica: Replica) -> bool:
    """Return whether rounding is measured. It is not for logits, or if autocast was asked for."""
    is_settled = replica.tuning.mixed_precision or replica.objective.takes_logits
    return not (is_settled or replica.precision.is_full)


def rounding_share(replica: Replica, batch: Batch, level: Level) -> float:
    """Return the share of the error on a batch that comes from rounding."""

    def output() -> object:
        with replica.trial_step():
            reseed(0, "rounding")
            return replica.forward(batch.clone(), level, training=True)

    compiled, replica.compiled = replica.compiled, None
    try:
        with replica.trial_step(no_grad=True):
            rounded = output()
            with replica.precision.in_full():
                exact = output()
            losses = [replica.loss(one, batch, level).item() for one in (rounded, exact)]
    finally:
        replica.compiled = compiled
    task = replica.objective.task
    pairs = [task.align(one, batch) for one in (rounded, exact)]
    if replica.objective.users_loss is not None or task.has_classes or not (pairs[0] and pairs[1]):
        return abs(losses[0] - losses[1]) / max(abs(losses[1]), 1e-30)
    # Unlike the difference of two losses, this does not depend on the signs of a few errors.
    noise, error = ((x - pairs[1][0]).square().nanmean().item() for x in pairs[0])
    return float(noise / max(error, 1e-30))


def refine_if_needed(replica: Replica, share: float) -> str | None:
    """Move to the next finer precision if `share` is too large, and then say so."""
    if share <= MAX_SHARE:
        return None
    before = replica.precision.title
    replica.precision.refine()
    return (
        f"Training in {replica.precision.title}: rounding to {before} causes "
        f"{min(share, 1):.0%} of the error."
    )
