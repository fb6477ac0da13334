"""Makes a function's `**options` behave as named arguments: in its signature, help and errors."""

import inspect
import textwrap
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar, cast, get_type_hints

import torch

from coarsefine.config.options import descriptions_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def takes(
    arguments: Callable[Parameters, object],
) -> Callable[[Callable[..., Result]], Callable[Parameters, Result]]:
    """Give a function the arguments of a dataclass, for editors, type checkers and `help`."""

    def decorate(function: Callable[..., Result]) -> Callable[Parameters, Result]:
        hints = get_type_hints(arguments, localns={"torch": torch})
        listed = inspect.signature(arguments).parameters.values()
        signature = inspect.signature(function).replace(
            parameters=[parameter.replace(annotation=hints[parameter.name]) for parameter in listed]
        )
        described = descriptions_of(cast(type, arguments))
        fill = textwrap.TextWrapper(92, subsequent_indent="    ", break_on_hyphens=False).fill
        lines = [fill(f"{name}: {described.get(name, '')}") for name in signature.parameters]
        listing = textwrap.indent("\n".join(lines), "    ")
        function.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{listing}"
        function.__annotations__ = hints | {"return": signature.return_annotation}
        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    return decorate


def check_keywords(function: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Refuse an unknown keyword as Python does."""
    if unknown := set(given).difference(known):
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
