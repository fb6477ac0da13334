"""The settings among which an arm is tuned, and how a baseline's search is widened."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

LR_STEP, BATCH_STEP = 3, 2
"""The factors between a further setting and the nearest that was tried."""


@dataclass(frozen=True)
class Setting:
    lr: float
    batch_size: int


def default_tries(usual: Setting, may_halve_batch: bool) -> list[dict[str, float]]:
    """Return the default tries: three learning rates, and half the batch size if allowed."""
    tries = [{"lr": usual.lr * factor} for factor in (1, LR_STEP, 1 / LR_STEP)]
    if may_halve_batch:
        tries.append({"batch_size": usual.batch_size // BATCH_STEP})
    return tries


def edges(best: Setting, tried: Sequence[Setting]) -> dict[str, Setting]:
    """Return each edge of the tried range on which `best` lies, with the setting beyond it.

    A value that is the same in all tries was not searched, and has no edge.
    """
    found = {}
    if len(lrs := {setting.lr for setting in tried}) > 1:
        if best.lr == max(lrs):
            found["highest learning rate"] = replace(best, lr=best.lr * LR_STEP)
        if best.lr == min(lrs):
            found["lowest learning rate"] = replace(best, lr=best.lr / LR_STEP)
    if len(sizes := {setting.batch_size for setting in tried}) > 1:
        if best.batch_size == max(sizes):
            found["largest batch size"] = replace(best, batch_size=best.batch_size * BATCH_STEP)
        if best.batch_size == min(sizes) and best.batch_size >= BATCH_STEP:
            found["smallest batch size"] = replace(best, batch_size=best.batch_size // BATCH_STEP)
    return found


def beyond_both_ends(best: Setting, tried: Sequence[Setting]) -> list[Setting]:
    """Return `best` with a lower and a higher learning rate than any tried, if that was varied."""
    if len(lrs := {setting.lr for setting in tried}) == 1:
        return []
    return [replace(best, lr=lr) for lr in (min(lrs) / LR_STEP, max(lrs) * LR_STEP)]
