"""Lists the public surface: names, signatures, flags, and the keys of what is written.

python tests/released/surface.py tests/fixtures/surface-NAME.json
"""

import dataclasses
import inspect
import io
import json
import os
import re
import sys
import tempfile
import warnings
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import golden
import stored_runs
import torch

import coarsefine as cf
import coarsefine.lightning
from coarsefine.cli.main import main

MODULES = {"coarsefine": cf, "coarsefine.lightning": coarsefine.lightning}
UNDOCUMENTED = {"COUNT", "USUAL", "rungs"}
"""Members by which `MRT` and `MRMF` share code. No user has a use for them."""
FREE_FORM = {"phases", "options"}
"""Mappings whose keys are not promised: activities, and a network's arguments."""


def parameters(function):
    """Name, kind and default of each, in order. `*args` and `**options` have no name to keep."""
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def is_ours(kind):
    return kind.__module__.partition(".")[0] == "coarsefine"


def description(thing):
    if not isinstance(thing, type):
        return {"parameters": parameters(thing)}
    # The classes that a user can name in `except` or `isinstance`
    bases = [b.__name__ for b in thing.__mro__[1:-1] if not is_ours(b) or b.__name__ in cf.__all__]
    if issubclass(thing, BaseException):
        return {"bases": bases}
    names = {name for kind in thing.__mro__ if is_ours(kind) for name in vars(kind)}
    if dataclasses.is_dataclass(thing):
        names |= {field.name for field in dataclasses.fields(thing)}
    special = {"__call__", "__iter__", "__len__"}
    members = sorted(n for n in names - UNDOCUMENTED if not n.startswith("_") or n in special)
    methods = {name: parameters(getattr(thing, name)) for name in members if name in special}
    return {"bases": bases, "parameters": parameters(thing), "members": members, "calls": methods}


def python_names():
    return {
        f"{title}.{name}": description(getattr(module, name))
        for title, module in MODULES.items()
        for name in module.__all__
    }


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as text, patch.dict(os.environ, COLUMNS="500"):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:  # After --help
            status = stop.code
    assert status == 0
    return text.getvalue()


def command_names():
    return re.findall(r"^  ([a-z]+) ", printed("--help"), re.MULTILINE)


def command_line(name):
    """From the help's left column, since its prose also mentions flags."""
    text = printed(name, "--help")
    column = " ".join(re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE))
    return {
        "positionals": re.findall(r"^  ([A-Z]+)\b", text, re.MULTILINE),
        "flags": sorted(set(re.findall(r"(?<!\S)--?[a-z][a-z-]*", column))),
    }


def config_keys(commands):
    """Every option is also a key, and `plan` takes the config of `train`."""

    def keys(name):
        flags = set(commands[name]["flags"]) - {"-h", "--help", "--config"}
        return {flag[2:].replace("-", "_") for flag in flags if not flag.startswith("--no-")}

    return {
        "train": sorted(keys("train")),
        "plan": sorted(keys("plan") | keys("train")),
        "compare": sorted(keys("compare")),
    }


def key_paths(value):
    """Such as `plan.level.grid`. The entries of a list count as one."""
    if isinstance(value, list):
        for entry in value:
            yield from key_paths(entry)
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield key
            if key not in FREE_FORM:
                yield from (f"{key}.{path}" for path in key_paths(inner))


def write_runs(scratch):
    """Between them, these have every kind of event and of stage."""
    jobs = golden.ONE_PROCESS
    jobs["auto-gives-up"](out=scratch / "reviewed")
    jobs["mge-adaptive"](out=scratch / "adaptive", task="denoise", steps=10)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cf.CoarsefineWarning)
        jobs["layers-augmented-lagrangian"](out=scratch / "layers")
        too_coarse = cf.Progressive([8])
        golden.fitted(golden.deep, golden.classes, too_coarse, grid=(16, 16), out=scratch / "left")
    golden.fitted(golden.flat, golden.vectors, cf.MRMF(1, patience=9), out=scratch / "fused")
    with suppress(cf.DivergedError):
        jobs["mge-adaptive"](out=scratch / "diverged", optimizer=torch.optim.SGD, lr=1e200)
    return stored_runs.resume("auto", scratch)


def written_keys(scratch):
    finished, data = write_runs(scratch), stored_runs.STORED / "data" / "classes"
    texts = [("summary.json", file.read_text()) for file in scratch.glob("*/summary.json")]
    for file in scratch.glob("*/events.jsonl"):
        # A resumed run's earlier events were written by the release, and would prove nothing.
        lines = file.read_text().splitlines()
        kinds = [json.loads(line)["event"] for line in lines]
        first = kinds.index("resume") if "resume" in kinds else 0
        texts += [
            (f"event {k}", line) for k, line in zip(kinds[first:], lines[first:], strict=True)
        ]
    plan = "plan", data, "--steps=10", "--device=cpu", "--model-options={widths: [2, 3]}", "--json"
    for method in ("{name: mrmf, patience: 9}", "layer-parallel", "mge"):
        texts.append(("plan --json", printed(*plan, "--method", method)))
    texts.append(("inspect --json", printed("inspect", data, "--json")))
    texts.append(("evaluate --json", printed("evaluate", finished, data, "--json")))
    found = {}
    for title, text in texts:
        found.setdefault(title, set()).update(key_paths(json.loads(text)))
    return {title: sorted(found[title]) for title in sorted(found)}


def listing():
    commands = {name: command_line(name) for name in command_names()}
    with tempfile.TemporaryDirectory() as scratch:
        written = written_keys(Path(scratch))
    return {
        "python": python_names(),
        "commands": commands,
        "config keys": config_keys(commands),
        "written keys": written,
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    Path(sys.argv[1]).write_text(json.dumps(listing(), indent=1) + "\n")
