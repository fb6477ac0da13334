"""The errors and warnings that users see, and checks that many options share."""

import difflib
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

_noting: list[list[str]] = []
_given: list[set[str]] = []


class CoarsefineError(Exception):
    """A mistake in the data, the model or the options. The message names the remedy."""


class DivergedError(CoarsefineError):
    """The loss or the weights stopped being finite."""


class DamagedSampleError(CoarsefineError):
    """A sample cannot be used. A run that this has stopped may be resumed on the mended data."""


class NotFiniteError(DamagedSampleError):
    """A sample holds NaN or infinity."""


class CoarsefineWarning(UserWarning):
    """The run goes on, but not in the way that was asked for."""


class DifferingShapesError(CoarsefineError):
    """Samples that were to be stacked differ in shape. Patches may still be cut from them."""


@contextmanager
def noted_warnings() -> Iterator[list[str]]:
    """Yield a list that gets the text of each of our warnings. They are still shown."""
    noted: list[str] = []
    _noting.append(noted)
    try:
        yield noted
    finally:
        _noting.pop()


@contextmanager
def each_warning_once() -> Iterator[None]:
    """Give none of our warnings twice, for work that may start over."""
    _given.append(set())
    try:
        yield
    finally:
        _given.pop()


def warn(message: str) -> None:
    if any(message in given for given in _given):
        return
    for given in _given:
        given.add(message)
    for noted in _noting:
        noted.append(message)
    warnings.warn(message, CoarsefineWarning, stacklevel=2)


def check_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise CoarsefineError(f"{name} must be True, False or None; got {value!r}.")
    return value


def check_choice(option: str, value: Any, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        near = difflib.get_close_matches(str(value), names, 1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise CoarsefineError(f"{option} must be one of {', '.join(names)}; got {value!r}.{hint}")


def check_positive(option: str, value: Any) -> float:
    """Return `value` as a float, if it is a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise CoarsefineError(f"{option} must be a number above zero; got {value!r}.")
    return float(value)


def check_not_negative(option: str, value: Any) -> float:
    """Return `value` as a float, if it is a finite number of zero or more."""
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise CoarsefineError(f"{option} must be zero or a number above zero; got {value!r}.")
    return float(value)


def check_integer(option: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int, if it is a whole number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise CoarsefineError(f"{option} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def describe(error: BaseException) -> str:
    """Return another library's exception in one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.')}" if lines else type(error).__name__


def format_shape(shape: Iterable[int]) -> str:
    """Return a shape as people write it: 3×128×128."""
    return "×".join(str(edge) for edge in shape) or "a scalar"
