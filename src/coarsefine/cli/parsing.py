"""Reads flags and config files. A flag wins over a config file, wherever it stands."""

import re
import types
import unicodedata
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import MISSING, Field
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

import yaml
from jsonargparse import ActionYesNo, ArgumentParser, DefaultHelpFormatter, get_loader

from coarsefine.cli.options import ARGUMENTS, COMMANDS
from coarsefine.config.budget import UNITS
from coarsefine.config.options import descriptions_of, flag_type, flags_of
from coarsefine.config.training import RunOptions
from coarsefine.errors import CoarsefineError, check_choice, describe
from coarsefine.io.limits import CONFIG_BYTES, CONFIG_VALUES, check_limit
from coarsefine.runs.migrations.records import migrate_config
from coarsefine.runs.paths import RunPaths

CONFIGURABLE = ("train", "plan", "compare")
ODD_SPACES = "\u00a0\u2007\u2009\u200b\u202f\u3000"


class _Help(DefaultHelpFormatter):
    """Each option's own words, without its Python type."""

    def _get_help_string(self, action: Any) -> str:
        return str(action.help)


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise CoarsefineError(f"{message}\nSee '{self.prog} --help'.")


def parse(name: str, argv: list[str]) -> tuple[list[Path | None], dict[str, Any]]:
    """Return the command's paths, and the options that a flag or a config file gives."""
    command, parser = COMMANDS[name], _parser(name)
    known = {key: flag for group in command.groups for key, flag in flags_of(group).items()}
    given = parser.parse_args(argv, defaults=False).as_dict()
    given = {key: value for key, value in given.items() if value is not None}
    paths = {key: given.pop(key) for key in command.arguments if key in given}
    if (config := given.pop("config", None)) is not None:
        # plan takes train's config, and has no use for the options of its run.
        unused = flags_of(RunOptions) if name == "plan" else {}
        read = _read(Path(config), {*known, *unused}, given)
        given = _over({key: read[key] for key in read if key in known}, given)
    if name == "train" and given.get("resume") and "out" in given:
        run = RunPaths(str(given["out"]))
        if _died_before_checkpoint(run):  # Otherwise the checkpoint has the run's options.
            given = _over(_read(run.config, known, given), given)
    values = {key: _checked(parser, paths, known[key], value) for key, value in given.items()}
    if command.needs_out and "out" not in values:
        raise CoarsefineError(f"{name} needs --out, to say where its results go.")
    found = [Path(paths[key]).expanduser() if key in paths else None for key in command.arguments]
    return found, values


def _checked(parser: _Parser, paths: dict[str, str], option: Field[Any], value: Any) -> Any:
    """Return a value from a flag or a file, converted to the option's type."""
    if "nargs" in _argument_type(option) and not isinstance(value, list | dict):
        value = [value]
    if value == [] and _argument_type(option).get("nargs") == "*":
        value = [True]
    try:
        if not _has_mapping(value):
            value = parser.parse_object({**paths, option.name: value}, defaults=False)[option.name]
        if isinstance(value, dict) and option.name == "ladder":
            return value  # `compare` checks each baseline's list.
        return _converted(value, flag_type(option)) if _has_mapping(value) else value
    except (CoarsefineError, TypeError) as error:
        raise CoarsefineError(
            f"{option.name} cannot be {value!r}. See '{parser.prog} --help' for what it takes."
        ) from error


def _has_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_has_mapping, value)))


def _converted(value: Any, hint: Any) -> Any:
    """Return a value with mappings as the type `hint`, or raise `TypeError`.

    jsonargparse never checks what a mapping holds, since it would import any `class_path` there.
    """
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is dict and isinstance(value, dict):
        return {key: _converted(item, arguments[1]) for key, item in value.items()}
    if origin is list and isinstance(value, list):
        return [_converted(item, arguments[0]) for item in value]
    for kind in arguments if origin not in (dict, list) else ():
        with suppress(TypeError):
            return _converted(value, kind)
    if isinstance(value, str):  # As from --model-options.depth 3.
        with suppress(yaml.YAMLError, ValueError):
            read = get_loader("yaml")(value)
            value = read if value == "null" or isinstance(read, int | float | list) else value
    if hint is float and type(value) in (int, float):
        return float(value)
    if hint is not Any:
        raise TypeError(f"{value!r} is no {hint}")
    return value


def _over(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return `given` over `stored`. A budget that is given replaces a stored one in any unit."""
    replaced = UNITS if given.keys() & UNITS else ()
    return {key: value for key, value in stored.items() if key not in replaced} | given


def refuse_code(stored: dict[str, Any], given: dict[str, Any]) -> None:
    """Refuse a user-supplied model that only a run's folder names."""
    if ":" in str(stored.get("model")) and "model" not in given:
        raise CoarsefineError(
            f"The run was started with --model {stored['model']}, and a run folder never imports "
            "code by itself. Give that option again."
        )


def _read(path: Path, known: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(CONFIG_BYTES + 1)
        check_limit(
            f"The config {path}", len(raw), "bytes or more", CONFIG_BYTES, "Check the path."
        )
        _check_spaces(raw, path)
        root = yaml.compose(raw, yaml.SafeLoader)
        _check_nodes(root, path)
        # Unlike PyYAML's, this loader reads 1e-3 as a number and 2030-01-01 as text.
        stored = {} if root is None else get_loader("yaml")(yaml.serialize(root)) or {}
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        if "'\\t'" in str(getattr(error, "problem", "")):
            raise CoarsefineError(
                f"The config {path} has a tab{where}, which YAML does not allow. Use spaces."
            ) from error
        raise CoarsefineError(
            f"Cannot read the config {path}{where}: {describe(error)}. It must be YAML in UTF-8."
        ) from error
    if not isinstance(stored, dict):
        raise CoarsefineError(f"The config {path} must hold lines of the form 'option: value'.")
    stored = {str(key).replace("-", "_"): value for key, value in stored.items()}
    is_stored = stored.pop("format_version", None) is not None  # A run wrote it.
    if is_stored or _is_in_run_folder(path):
        refuse_code(stored, given)
    if is_stored:
        stored = migrate_config(stored)
    for key in stored:
        check_choice(f"A key of {path}", key, known)
    return {key: value for key, value in stored.items() if value is not None}


def _is_in_run_folder(path: Path) -> bool:
    """Return whether a file is a run's config.yaml, whatever it says of itself."""
    run = RunPaths(path.parent)
    others = run.events, run.checkpoint, run.summary, run.weights
    return path.name == run.config.name and sum(file.exists() for file in others) > 1


def _died_before_checkpoint(run: RunPaths) -> bool:
    """Return whether a run wrote its config.yaml, and has saved nothing else to resume from."""
    return run.config.is_file() and not (run.has_checkpoint() or run.summary.exists())


def _check_spaces(raw: bytes, path: Path) -> None:
    """Refuse what looks like a space after a key or in an indent, and is none to YAML."""
    text = yaml.reader.Reader(raw).prefix(len(raw))
    if found := re.search(f"^[^#'\"\n]*?([{ODD_SPACES}])", text, re.MULTILINE):
        line = text.count("\n", 0, found.end()) + 1
        raise CoarsefineError(
            f"Line {line} of the config {path} has a {unicodedata.name(found[1]).lower()}, as text "
            "from a web page often has. Type an ordinary space, or put the value in quotes."
        )


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Refuse a key that is given twice, and references that unfold without end."""
    waiting, count = [root], 0
    while waiting:
        node, count = waiting.pop(), count + 1
        check_limit(
            f"The config {path}",
            count + len(waiting),
            "values or more",
            CONFIG_VALUES,
            "Shorten it.",
        )
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            waiting += [value for _, value in node.value]
            keys = Counter(str(key.value).replace("-", "_") for key, _ in node.value)
            for key in (key for key, times in keys.items() if times > 1):
                raise CoarsefineError(f"The config {path} gives {key} twice. Keep one of them.")


def _parser(name: str) -> _Parser:
    command = COMMANDS[name]
    shown = [a.upper() if command.needs_arguments else f"[{a.upper()}]" for a in command.arguments]
    usage = " ".join(["%(prog)s", *shown, "[options]"])
    parser = _Parser(
        prog=f"coarsefine {name}",
        usage=usage,
        description=command.summary,
        formatter_class=_Help,
        allow_abbrev=False,
    )
    for argument in command.arguments:
        optional: dict[str, Any] = {} if command.needs_arguments else {"nargs": "?"}
        parser.add_argument(
            argument, metavar=argument.upper(), help=ARGUMENTS[argument], **optional
        )
    if name in CONFIGURABLE:
        parser.add_argument("--config", metavar="FILE", help="A YAML file of any of these options.")
    added: set[str] = set()
    for group in command.groups:
        section = parser.add_argument_group(title_of(group))
        texts = help_of(group)
        for key, option in flags_of(group).items():
            if key not in added:  # Two groups may share a base class.
                added.add(key)
                text = texts[key].replace("`", "")
                flag = "--" + key.replace("_", "-")
                section.add_argument(flag, help=text, default=None, **_argument_type(option))
    return parser


def title_of(group: type) -> str:
    """Return the heading of a group of options, which is the first sentence of its docstring."""
    return (group.__doc__ or "").partition(".")[0]


def help_of(group: type) -> dict[str, str]:
    """Return the description of each flag in a group, with its default."""
    descriptions = descriptions_of(group)
    return {
        key: descriptions[key] + _default_text(option.default)
        for key, option in flags_of(group).items()
    }


def _default_text(default: Any) -> str:
    if default is MISSING or default is None or default is False:
        return ""
    if isinstance(default, tuple):
        default = " ".join(map(str, default))
    return f" Default: {'on' if default is True else default}."


def _argument_type(option: Field[Any]) -> dict[str, Any]:
    """Return the arguments of `add_argument` that say how a flag's value is written."""
    hint = flag_type(option)
    union = isinstance(hint, types.UnionType) or type(None) in get_args(hint)
    kinds = [kind for kind in get_args(hint) if kind is not type(None)] if union else [hint]
    if kinds == [bool]:
        return {"action": ActionYesNo(no_prefix="no-")}
    if kinds[0] == list[bool | int]:  # The flag alone means all.
        return {"type": bool | int, "nargs": "*"}
    if kinds[0] in (list[str], list[int], list[float], list[float | str]):
        return {"type": get_args(kinds[0])[0], "nargs": "+"}
    return {"type": _with_plain_dicts(kinds[0] if len(kinds) == 1 else hint)}


def _with_plain_dicts(hint: Any) -> Any:
    """Return a type that says nothing of what its dicts hold. `_converted` checks that."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is dict:
        return dict
    if origin is list:
        return types.GenericAlias(list, _with_plain_dicts(arguments[0]))
    if isinstance(hint, types.UnionType):
        return reduce(or_, map(_with_plain_dicts, arguments))
    return hint
