"""Checks of single training options. Each returns the value to keep."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from os import PathLike
from typing import Any

from coarsefine.config.options import Check
from coarsefine.config.tuning import Tuning
from coarsefine.errors import CoarsefineError, check_choice, check_integer, check_not_negative

KINDS = "field", "label map", "noise", "boxes", "points", "other"


def integer_from(least: int) -> Check:
    return lambda name, value: check_integer(name, value, least)


def share_below_one(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise CoarsefineError(f"{name} must be in [0, 1); got {value!r}.")
    return float(value)


def edges(name: str, value: Any) -> list[int]:
    """Check a size: one edge, or one for each axis."""
    given = list(value) if isinstance(value, list | tuple) and value else [value]
    return [check_integer(name, edge) for edge in given]


def class_weights(name: str, value: Any) -> str | list[float]:
    """Check "balanced", or a weight for each class. A flag's values come as a list of text."""
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if [str(one) for one in values] == ["balanced"]:
        return "balanced"
    try:
        weights = [check_not_negative(name, float(one)) for one in values]
    except (TypeError, ValueError):
        weights = []
    if not any(weights):
        raise CoarsefineError(
            f"{name} must be 'balanced', or a number for each class; got {value!r}."
        )
    return weights


def input_and_target_keys(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise CoarsefineError(f"{name} must be a pair, such as ('image', 'label'); got {value!r}.")
    return value[0], value[1]


def entry_kinds(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise CoarsefineError(f"{name} must be a dict, such as {{'inputs[1]': 'field'}}.")
    for kind in value.values():
        check_choice(f"A value of {name}", kind, KINDS)
    return dict(value)


def axes(name: str, value: Any) -> bool | list[int] | None:
    """Check True for all axes, or some by number. A flag's values come as a list."""
    given = list(value) if isinstance(value, list | tuple) else [value]
    if len(given) == 1 and isinstance(given[0], bool):
        return given[0] or None
    return [check_integer(f"An axis of {name}", axis, -8) for axis in given]


def axes_of(name: str, option: Any, dims: int) -> tuple[int, ...]:
    """Return the axes that an option names, counted from 0, once their number is known."""
    if not option or isinstance(option, bool):
        return tuple(range(dims)) if option else ()
    if any(not -dims <= axis < dims for axis in option):
        raise CoarsefineError(
            f"{name} is {list(option)}, but the spatial axes are 0 to {dims - 1}. Correct it."
        )
    return tuple(sorted({axis % dims for axis in option}))


def resolution(name: str, value: Any) -> str | float:
    """Check "full", "auto" or a factor. A factor of 1 is "full"."""
    if isinstance(value, str) and value in ("full", "auto"):
        return value
    if isinstance(value, Real) and not isinstance(value, bool) and 1 <= float(value) < math.inf:
        return "full" if value == 1 else float(value)
    raise CoarsefineError(
        f"{name} must be 'full', 'auto' or a factor of 1 or more, as 2 halves each edge; got "
        f"{value!r}."
    )


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> Any:
        check_choice(name, value, choices)
        return value

    return check


def callable_like(example: str, classes_allowed: bool = False) -> Check:
    """Return a check that a value is callable, whose message shows `example`."""

    def check(name: str, value: Any) -> Any:
        if not callable(value):
            raise CoarsefineError(
                f"{name} must be a callable, such as {example}; got a {type(value).__name__}."
            )
        if isinstance(value, type) and not classes_allowed:
            raise CoarsefineError(f"{name} is a class. Pass an instance: {value.__name__}().")
        return value

    return check


def name_or(names: Iterable[str], otherwise: Check) -> Check:
    """Return a check that a text is one of `names`, and that anything else passes `otherwise`."""

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return otherwise(name, value)
        check_choice(name, value, names)
        return value

    return check


def tuning_object(name: str, value: Any) -> Tuning:
    if not isinstance(value, Tuning):
        raise CoarsefineError(f"{name} must be a coarsefine.Tuning; got {value!r}.")
    return value


def folder_path(name: str, value: Any) -> Any:
    if not isinstance(value, str | PathLike):
        raise CoarsefineError(f"{name} must be the path of a folder; got {value!r}.")
    return value


def event_callbacks(name: str, value: Any) -> tuple[Any, ...]:
    callbacks = tuple(value) if isinstance(value, list | tuple) else (value,)
    for callback in callbacks:
        if not callable(callback) or isinstance(callback, type):
            raise CoarsefineError(f"A callback must be a function of one event; got {callback!r}.")
    return callbacks


def metric_targets(name: str, value: Any) -> float | dict[str, float]:
    def is_finite(number: Any) -> bool:
        return isinstance(number, Real) and not isinstance(number, bool) and math.isfinite(number)

    if is_finite(value):
        return float(value)
    if isinstance(value, Mapping) and value and all(map(is_finite, value.values())):
        return {metric: float(number) for metric, number in value.items()}
    raise CoarsefineError(
        f"{name} must be a number for the first metric, or a mapping such as "
        f"{{'accuracy': 0.9}}; got {value!r}."
    )
