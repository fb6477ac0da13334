"""The rules of resuming, for `fit` and the command alike.

An option that is left out takes its stored value, so a run goes on as it began, whatever a later
release would choose. An option that is given is never replaced: if it differs, it is refused.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from coarsefine import methods
from coarsefine.config.budget import UNITS
from coarsefine.config.options import values_of
from coarsefine.config.restoration import Restoration
from coarsefine.data.augment import Augment
from coarsefine.errors import CoarsefineError, warn
from coarsefine.runs.description import SPLITS, RunDescription
from coarsefine.runs.migrations.checkpoints import with_checksums
from coarsefine.training.recovery import LR_CUT
from coarsefine.training.state import TrainingState


def completed_options(
    given: Mapping[str, Any], stored: RunDescription, folder: Path
) -> dict[str, Any]:
    """Return the options that are `given`, and the stored values of all others."""
    given, options = _without_none(given), _without_none(stored.options)
    if isinstance(restoration := given.get("task"), Restoration):
        given |= _without_none(values_of(restoration))
        given["task"] = given.pop("kind")
    if given.get("task", options["task"]) != options["task"]:
        raise _refusal(folder, "task", options["task"], given["task"])

    # A loader may supply the batch size, so `Setup` compares that with the stored one.
    unused = ["batch_size"]
    if given.keys() & UNITS:
        unused += UNITS
    if callable(given.get("optimizer")) or "optimizer" not in options:
        unused += "optimizer", "lr", "weight_decay"
    if "augment" in options:
        options["augment"] = Augment(**options["augment"])

    method = given.get("method", options["method"])
    method = {"name": method} if isinstance(method, str) else method
    if options["method"]["name"] not in methods.METHODS:
        unused.append("method")
    elif isinstance(method, Mapping) and method.get("name") == options["method"]["name"]:
        given["method"] = {**options["method"], **method}
    return {name: value for name, value in options.items() if name not in unused} | given


def resumed_description(
    stored: RunDescription, now: RunDescription, failures: Collection[str], folder: Path
) -> RunDescription:
    """Return the description with which a run goes on, or refuse it if it is `now` another run.

    The `failures` are the events that ended it. It may change what their errors told the user to.
    """
    observed, options = with_checksums(stored.observed, now.observed), dict(stored.options)
    if "diverged" in failures:
        options["lr"] = min(options["lr"], now.options["lr"])
    for split in SPLITS if "damaged" in failures else ():
        if _shape_in(now.observed[split]) == _shape_in(observed[split]):
            observed[split] = now.observed[split]

    identity = now.identity()
    expected = replace(stored, observed=observed, options=options).identity()
    if now.options["optimizer"] is not None:
        # No option sets these, and they come back with the optimizer's state.
        expected.pop("optimizer's betas", None)
        expected.pop("optimizer's momentum", None)
    if None in (options["loss"], now.options["loss"]):
        del expected["built-in loss"]  # A user-supplied loss may have been repaired.
    for name, then in expected.items():
        if identity.get(name) != then:
            raise _refusal(folder, name, then, identity.get(name))
    options["loss"] = now.options["loss"]
    return replace(now, observed=observed, options=options, left_open=stored.left_open)


def apply_changes(state: TrainingState, stored: RunDescription, now: RunDescription) -> None:
    """Make a state that has just been loaded suit a lower rate or repaired data, and say so."""
    before, after, position = stored.identity(), now.identity(), state.controller.position
    before |= with_checksums(stored.observed, now.observed)
    if after["lr"] != before["lr"]:
        # The default schedule follows the new peak. A scheduler has stored its own rates.
        position.lr_scale *= LR_CUT**position.recoveries
        position.recoveries = 0
        if state.problem.config.scheduler is not None:
            position.lr_scale *= after["lr"] / before["lr"]
    step = state.controller.total_steps
    for name in (name for name in ("lr", *SPLITS) if after[name] != before[name]):
        text = f"The run goes on with the {name} {after[name]}, in place of {before[name]}."
        state.log.emit("decision", seconds=state.clock.read(), step=step, text=text)
        if name in SPLITS and state.problem.group.is_leader:
            warn(text)


def _refusal(folder: Path, name: str, then: object, now: object) -> CoarsefineError:
    longer = " To train a finished run for longer, name it as init_from (--init-from) there."
    return CoarsefineError(
        f"Cannot resume {folder}: its {name} was {then}, and is now {now}. Resume with "
        f"what it was, or train into another folder.{longer if name == 'budget' else ''}"
    )


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _shape_in(checksum: str) -> str:
    return checksum.partition(" samples of ")[2].partition(" (")[0]
