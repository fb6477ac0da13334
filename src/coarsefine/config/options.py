"""How an option is declared.

An option is a field of a dataclass, described under `Args:` in the docstring of that class. The
arguments of `fit` and `compare`, the command's flags, the keys of a YAML file and a run's identity
are all made from those declarations.
"""

from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

Check = Callable[[str, Any], Any]
"""Takes an option's name and value. Returns the value to keep, or raises `CoarsefineError`."""
Group = TypeVar("Group")
NOT_STORED = ("out", "resume", "overwrite")
"""These options say where a run is, and are no part of it."""


def option(
    default: Any, *, check: Check | None = None, flag: Any = True, identity: bool = False
) -> Any:
    """Declare an option.

    Args:
        default: Its value when it is left out.
        check: Validates and converts a value. It is not called on a default of None.
        flag: False if it exists only in Python. Otherwise it is a flag and a YAML key, of the
            field's own type or of the type given here.
        identity: Whether it changes what a run computes, so that a resumed run or comparison
            refuses any value but the stored one.
    """
    return field(default=default, metadata={"check": check, "flag": flag, "identity": identity})


@dataclass(frozen=True)
class Options:
    """The base of classes of options. It runs each option's check."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            check, value = declared.metadata.get("check"), getattr(self, declared.name)
            if check is not None and not (value is None and declared.default is None):
                object.__setattr__(self, declared.name, check(declared.name, value))

    def filled_in(self, values: Mapping[str, Any]) -> Self:
        """Return the options with `values` in place of those that were left out."""
        return replace(self, **{k: v for k, v in values.items() if getattr(self, k) is None})


def names_of(options: Any) -> list[str]:
    return [declared.name for declared in fields(options)]


def values_of(options: Any) -> dict[str, Any]:
    """Return a dataclass's values by name. Unlike `asdict`, it copies nothing."""
    return {name: getattr(options, name) for name in names_of(options)}


def from_values(group: type[Group], values: Mapping[str, Any]) -> Group:
    """Return a group of options with those of the `values` that belong to it."""
    return group(**{name: values[name] for name in names_of(group) if name in values})


def flag_values(*groups: Any) -> dict[str, Any]:
    """Return the values of the flags that a run stores, from objects of these groups."""
    flags = {name: getattr(group, name) for group in groups for name in flags_of(group)}
    stored = {name: value for name, value in flags.items() if name not in NOT_STORED}
    return {name: str(x) if isinstance(x, Path) else x for name, x in stored.items()}


def flags_of(options: Any) -> dict[str, Field[Any]]:
    """Return the options of a class that the command has as flags, by name."""
    return {f.name: f for f in fields(options) if f.metadata.get("flag", True) is not False}


def flag_type(declared: Field[Any]) -> Any:
    """Return the type of the value that an option's flag takes."""
    flag = declared.metadata.get("flag", True)
    return declared.type if flag is True else flag


def identity_of(options: Any) -> dict[str, Any]:
    """Return the default of each option that was declared with `identity=True`, by name."""
    return {f.name: f.default for f in fields(options) if f.metadata.get("identity")}


def descriptions_of(options: type) -> dict[str, str]:
    """Return each option's description, from the docstrings of a class and its bases."""
    from docstring_parser import google  # Only a command's help needs it.

    return {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for base in options.__mro__[:-1]
        for parameter in google.parse(base.__doc__ or "").params
    }
