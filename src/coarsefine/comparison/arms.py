"""From the options of `compare` to checked arms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from coarsefine import methods
from coarsefine.comparison.search import Setting
from coarsefine.comparison.study import ADAMW_ARM, Arm
from coarsefine.errors import CoarsefineError, check_choice, check_integer, check_positive
from coarsefine.plans import Method


def methods_by_label(given: Any, baselines: Sequence[str]) -> dict[str, Method]:
    """Return each method by its label, with `plain` first if it is a baseline."""
    if not isinstance(given, Mapping):
        entries = list(map(_resolve, given if isinstance(given, list | tuple) else [given]))
        given = {methods.settings(method)["name"]: method for method in entries}
        if len(given) < len(entries):
            raise CoarsefineError("Two methods have the same name. Pass a dict to label them.")
    if ADAMW_ARM in given:
        raise CoarsefineError(f"{ADAMW_ARM} is the label of a baseline. Choose another.")
    found = {"plain": "plain", **given} if "plain" in baselines else given
    return {str(label): _resolve(method) for label, method in found.items()}


def _resolve(method: Any) -> Method:
    return methods.resolve(method, methods.ARMS)


def make_arms(
    found: dict[str, Method],
    baselines: Sequence[str],
    tries: Any,
    ladder: Any,
    seconds: float,
    tune_at: float,
    usual: dict[str, Setting],
) -> dict[str, Arm]:
    """Check the options `tries` and `ladder`, and return an `Arm` for each method.

    `usual` is each method's untuned setting. A baseline is tuned at `tune_at` times `seconds`.
    """
    for name in baselines:
        check_choice("A baseline", name, found)
    if not baselines or not found.keys() - set(baselines):
        raise CoarsefineError("Name a method to compare besides the baseline, such as progressive.")
    tries = _list_per_arm("tries", tries, list(found))
    ladder = _list_per_arm("ladder", ladder, baselines)
    if len({len(entries) for entries in tries.values()}) > 1:
        raise CoarsefineError(
            "Every arm must get the same number of tries, or the result is unfair."
        )
    multiples = {
        name: {check_positive("An entry of ladder", multiple) for multiple in entries}
        for name, entries in ladder.items()
    }
    return {
        name: Arm(
            methods.settings(method),
            [_setting(entry, usual[name]) for entry in tries[name] or [{}]],
            seconds * tune_at if name in baselines else seconds,
            sorted(multiples[name] - {1}) if name in baselines else None,
        )
        for name, method in found.items()
    }


def adamw_arm(plain: Arm, lr_factor: float) -> Arm:
    """Return the baseline of the total gain: `plain`, with learning rates that suit AdamW."""
    return replace(plain, tries=[replace(s, lr=s.lr * lr_factor) for s in plain.tries])


def tries_set(tries: Any, name: str) -> bool:
    """Return whether the option `tries` sets `name` anywhere, however it is nested."""
    if isinstance(tries, Mapping):
        return name in tries or any(tries_set(part, name) for part in tries.values())
    return isinstance(tries, list | tuple) and any(tries_set(part, name) for part in tries)


def _list_per_arm(option: str, value: Any, names: Sequence[str]) -> dict[str, Sequence[Any]]:
    """Return a list for each name, from one list for all or a mapping with one for each."""
    each = dict(value) if isinstance(value, Mapping) else dict.fromkeys(names, value)
    if set(each) != set(names) or not all(isinstance(v, list | tuple) for v in each.values()):
        raise CoarsefineError(
            f"{option} must be one list, or a dict with a list for each of {', '.join(names)}."
        )
    return each


def _setting(entry: Any, usual: Setting) -> Setting:
    if not isinstance(entry, Mapping):
        raise CoarsefineError(
            f"A try must look like {{'lr': 3e-3, 'batch_size': 32}}; got {entry!r}."
        )
    for key in entry:
        check_choice("A key of a try", key, ("lr", "batch_size"))
    return Setting(
        check_positive("lr", entry.get("lr", usual.lr)),
        check_integer("batch_size", entry.get("batch_size", usual.batch_size)),
    )
