"""Chooses the optimizer, its learning rate and schedule, and averaging, where the user has not."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from coarsefine.config.optimizers import OPTIMIZERS
from coarsefine.optim.optimizers import info_of
from coarsefine.optim.schedule import LATE_DECAY, LONG_DECAY
from coarsefine.planning.batch_size import given_batch_size
from coarsefine.planning.pretraining import is_pretrained
from coarsefine.runtime.torch_compat import BatchNorm
from coarsefine.surgery.weights import has_trained_statistics, normalised_share, ordinary_share
from coarsefine.tasks.problem import Problem

LEAST_ORDINARY = 0.5
"""Muon is chosen only if this share of the weights is in convolutions and linear layers."""
FEW_NORMS = 1 / 6
"""A model has few normalisation layers if under this share of its layers have one."""
WIDE_HEAD = 4096
"""A linear layer with more inputs takes flattened maps. From cosmology, and tried on Imagenette."""
PRETRAINED_LR = 2e-4
"""For a pretrained model that has no batch norm to absorb a change of scale."""


def choose_recipe(model: nn.Module, problem: Problem) -> tuple[dict[str, Any], list[str]]:
    """Return the values of the options `optimizer`, `lr` and `average`, and the reasons."""
    config = problem.config
    if callable(config.optimizer):
        return {}, []
    name, why = _optimizer(model, problem)
    lr, lr_reason = config.lr, "as given"
    if lr is None:
        lr, lr_reason = _learning_rate(model, problem, name)
    reasons = [why, f"A peak learning rate of {lr:.3g}, {lr_reason}."]
    average = config.average
    # At the end of the decay the average is no better than the last weights.
    may_end_early = config.stop_at and config.scheduler is None
    if average is None and may_end_early and OPTIMIZERS[name].averages_early_stop:
        average = True
        reasons.append("Averaged weights: stop_at may end the run before the rate has fallen.")
    return {"optimizer": name, "lr": lr, "average": average}, reasons


def choose_schedule(optimizer: Optimizer, restarts_top: bool) -> tuple[tuple[float, float], str]:
    """Return where the default schedule's plateau starts and ends, and that in words.

    A top that starts afresh late in the run needs a learning rate that is still high.
    """
    start, end = LONG_DECAY if info_of(optimizer).long_decay and not restarts_top else LATE_DECAY
    return (start, end), (
        f"The learning rate rises over the first {start:.0%} of the budget, and falls to zero over "
        f"the last {1 - end:.0%}."
    )


def _optimizer(model: nn.Module, problem: Problem) -> tuple[str, str]:
    config = problem.config
    if isinstance(config.optimizer, str):
        return config.optimizer, f"The optimizer is {config.optimizer}, as given."
    if given := config.adamw_settings:
        return (
            "adamw",
            f"AdamW: you set {' and '.join(given)}, whose usual values do not suit Muon.",
        )
    if is_pretrained(problem):
        return "adamw", "AdamW: the model is pretrained, and Muon would move every direction of it."
    if given_batch_size(problem) == 1 and config.accumulate == 1:
        return "adamw", "AdamW: Muon would amplify the noise in a batch of one."
    if (share := ordinary_share(model)) < LEAST_ORDINARY:
        return "adamw", f"AdamW: convolutions and linear layers hold only {share:.0%} of the model."
    return "muon", "Muon: from scratch it needs fewer steps than AdamW."


def _learning_rate(model: nn.Module, problem: Problem, optimizer: str) -> tuple[float, str]:
    if is_pretrained(problem) and not has_trained_statistics(model):
        return PRETRAINED_LR, "lower than usual to spare pretrained weights without batch norm"
    info = OPTIMIZERS[optimizer]
    has_batch_norm = any(isinstance(module, BatchNorm) for module in model.modules())
    lower = info.few_batch_norms_lr if has_batch_norm else info.few_norms_lr
    if lower is not None and (share := normalised_share(model)) < FEW_NORMS:
        how_many = "few" if share else "no"
        return lower, f"lower than usual since the model has {how_many} normalisation layers"
    widest = max((m.in_features for m in model.modules() if isinstance(m, nn.Linear)), default=0)
    if info.wide_head_lr is not None and widest > WIDE_HEAD:
        return info.wide_head_lr, f"lower than usual since a linear layer has {widest:,} inputs"
    return info.lr, "the usual one for this optimizer"
