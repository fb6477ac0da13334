"""How an option is declared.

An option is a field of a dataclass, described under `Args:` in the docstring of that class. The
arguments of `fit` and `compare`, the command's flags, the keys of a YAML file and a run's identity
are all made from those declarations.
"""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any

Check = Callable[[str, Any], Any]
"""Takes an option's name and value. Returns the value to keep, or raises `CoarsefineError`."""


def option(
    default: Any, *, check: Check | None = None, flag: Any = True, identity: bool = False
) -> Any:
    """Declare an option.

    Args:
        default: Its value when it is left out.
        check: Validates and converts a value. It is not called on a default of None.
        flag: False if it exists only in Python. Otherwise it is a flag and a YAML key, of the
            field's own type or of the type given here.
        identity: Whether a checkpoint stores it under its name. A resumed run then takes the stored
            value if the option is left out, and refuses any other value.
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


def names_of(options: Any) -> list[str]:
    return [declared.name for declared in fields(options)]


def values_of(options: Any) -> dict[str, Any]:
    """Return a dataclass's values by name. Unlike `asdict`, it copies nothing."""
    return {name: getattr(options, name) for name in names_of(options)}


def flags_of(options: Any) -> dict[str, Field[Any]]:
    """Return the options of a class that the command has as flags, by name."""
    return {f.name: f for f in fields(options) if f.metadata.get("flag", True) is not False}


def flag_type(declared: Field[Any]) -> Any:
    """Return the type of the value that an option's flag takes."""
    flag = declared.metadata.get("flag", True)
    return declared.type if flag is True else flag


def identity_of(options: Any) -> dict[str, Any]:
    """Return the options that were declared with `identity=True`: each one's default, by name.

    What was stored before an option existed is taken to have that default.
    """
    return {f.name: f.default for f in fields(options) if f.metadata.get("identity")}


def descriptions_of(options: type) -> dict[str, str]:
    """Return each option's description, from the docstrings of a class and its bases."""
    from docstring_parser import google  # Only a command's help needs it.

    return {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for base in options.__mro__[:-1]
        for parameter in google.parse(base.__doc__ or "").params
    }
