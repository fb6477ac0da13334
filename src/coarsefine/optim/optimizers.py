"""Builds the optimizer from its entry in the table, or from the user's factory."""

import inspect
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from coarsefine.config.optimizers import OPTIMIZERS, USER_SUPPLIED, OptimizerInfo
from coarsefine.config.training import DEFAULT_WEIGHT_DECAY, Recipe
from coarsefine.errors import CoarsefineError, describe
from coarsefine.runtime.devices import has_graphs

FACTORY_LR = 1e-3
"""For a user's factory that asks for `lr`. A resumed run is given it again, so it never changes."""
BETAS = (0.8, 0.999)
"""Less momentum than torch's 0.9, which learned faster in runs of a few thousand steps."""
RESTORATION_BETAS = (0.8, 0.95)
"""With a long memory, one rough sample in a small batch takes a step that ruins the model."""


def make_optimizer(
    model: nn.Module, recipe: Recipe, is_restoration: bool = False, outside: Sequence[Tensor] = ()
) -> Optimizer:
    """Return the recipe's optimizer for the trainable parameters, and for those `outside`."""
    parameters = [p for p in (*model.parameters(), *outside) if p.requires_grad]
    if not parameters:
        raise CoarsefineError("The model has nothing to train. Unfreeze some of its parameters.")
    if callable(recipe.optimizer):
        return _users_optimizer(recipe.optimizer, parameters, recipe)
    info = OPTIMIZERS[recipe.optimizer or "adamw"]
    arguments = info.arguments(RESTORATION_BETAS if is_restoration else BETAS)
    if info.can_fuse:
        arguments["fused"] = all(
            p.is_floating_point() and (p.is_cpu or has_graphs(p.device)) for p in parameters
        )
    weight_decay = DEFAULT_WEIGHT_DECAY if recipe.weight_decay is None else recipe.weight_decay
    build = resolve_name(info.import_path)
    return build(parameters, lr=recipe.lr or info.lr, weight_decay=weight_decay, **arguments)


def info_of(optimizer: Optimizer) -> OptimizerInfo:
    """Return the table's entry for an optimizer's class, which a user's factory may have built."""
    by_class = {resolve_name(info.import_path): info for info in OPTIMIZERS.values()}
    bases = type(optimizer).__mro__
    return next((by_class[base] for base in bases if base in by_class), USER_SUPPLIED)


def twin_of(optimizer: Optimizer, parameters: list[Tensor]) -> Optimizer:
    """Return an optimizer like a built-in one, for parameters on which a step can be timed."""
    info = info_of(optimizer)
    arguments = {name: optimizer.defaults[name] for name in info.arguments(BETAS)}
    return resolve_name(info.import_path)(parameters, lr=info.lr, **arguments)


def required_arguments(factory: Callable[..., Any]) -> list[str]:
    """Return the names of the arguments that a callable has no default for."""
    return [
        name
        for name, p in inspect.signature(factory).parameters.items()
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _users_optimizer(
    factory: Callable[..., Any], parameters: list[Tensor], recipe: Recipe
) -> Optimizer:
    takes_lr = "lr" in required_arguments(factory)
    try:
        optimizer = factory(parameters, **({"lr": recipe.lr or FACTORY_LR} if takes_lr else {}))
    except Exception as error:
        raise CoarsefineError(
            f"The optimizer factory failed: {describe(error)}. "
            "It must take the parameters and return an optimizer."
        ) from error
    if not isinstance(optimizer, Optimizer):
        raise CoarsefineError(f"The optimizer factory must return an optimizer; got {optimizer!r}.")
    if recipe.lr is not None and not takes_lr:
        _set_largest(optimizer, "lr", recipe.lr)
    if recipe.weight_decay is not None:
        if "weight_decay" not in optimizer.defaults:
            raise CoarsefineError(
                f"{type(optimizer).__name__} has no weight decay. Leave weight_decay out."
            )
        _set_largest(optimizer, "weight_decay", recipe.weight_decay)
        optimizer.defaults["weight_decay"] = recipe.weight_decay
    return optimizer


def _set_largest(optimizer: Optimizer, name: str, value: float) -> None:
    """Set a hyperparameter. Groups that the factory gave different values keep their ratios."""
    largest = max(group[name] for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        group[name] = value * (group[name] / largest if largest else 1)
