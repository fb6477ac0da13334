"""The description of a run from before format 5, which spread it over three records."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from coarsefine.io.description import Description
from coarsefine.io.loading import reading_options
from coarsefine.runs.migrations.records import default_loss, migrate_summary

OPTIONS_IN_IDENTITY = (
    *("ignore_index", "label_smoothing", "periodic", "class_weights", "keep", "patience"),
    *("accumulate", "clip", "average", "seed", "stop_at", "metric", "lr"),
)
NOT_OBSERVED = *OPTIONS_IN_IDENTITY, "built-in loss", "budget", "batch_size"
SETUP = (
    *("parameters", "patch", "samples", "batch_size", "evaluation_batch_size"),
    *("device", "ranks", "threads", "versions"),
)


def description_from(
    identity: dict[str, Any], first_event: dict[str, Any], config_file: Path
) -> dict[str, Any]:
    """Return the stored form of a `RunDescription`."""
    start, config = migrate_summary(first_event), _read(config_file)
    data = Description.from_dict(start["data"])
    chosen = {name: identity.get(name) for name in OPTIONS_IN_IDENTITY} | data.task_options()
    chosen |= {"patch": start["patch"], "average": bool(chosen["average"])}
    chosen |= _augmentation(identity["Augment"])
    if data.channel_axis or data.image_dtype:  # The command has read the data.
        chosen |= _reading(data, config.get("size"), knows_spacing="spacing" in first_event["data"])

    optimizer = identity["optimizer"].lower()
    is_built_in = optimizer in ("adamw", "muon") and config.get("optimizer", optimizer)
    pinned = {
        "method": start["method"],
        **dict.fromkeys(("epochs", "steps", "seconds")),
        start["budget"]["unit"]: start["budget"]["amount"],
        "loss": identity.get("built-in loss", default_loss(identity["task"])),
        "optimizer": optimizer if is_built_in else None,
        "lr": identity["lr"],
        "weight_decay": json.loads(identity.get("optimizer's weight_decay", "null")),
    }
    given = pinned | config | pinned  # The method comes first in a config.yaml.
    left_open = [name for name in chosen if given.get(name) is None]
    # The file may have been edited, so it only tells which of these options were given.
    given |= {name: chosen[name] for name in OPTIONS_IN_IDENTITY}
    given["ignore_index"] = identity["ignore_index"]
    return {
        "observed": {
            name: value
            for name, value in identity.items()
            if name not in NOT_OBSERVED and not name.startswith("method")
        },
        "options": given | {name: chosen[name] for name in left_open},
        "left_open": left_open,
        "data": start["data"],
        "model": start["model"],
        "setup": {name: start[name] for name in SETUP},
    }


def _read(config_file: Path) -> dict[str, Any]:
    """Return the options in a config.yaml. A run could be resumed without that file."""
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError, KeyError):
        config = dict(yaml.safe_load(config_file.read_bytes()))
        del config["format_version"]
        return config | ({"nodata": float(config["nodata"])} if config.get("nodata") else {})
    return {}


def _augmentation(stored: str) -> dict[str, Any]:
    values = {} if stored == "not used" else json.loads(stored)
    return {
        "augment": values if values.keys() == {"flip", "shift"} else None,
        "flip": bool(values.get("flip")),
        "shift": values.get("shift", 0.0),
    }


def _reading(data: Description, size: list[int] | None, knows_spacing: bool) -> dict[str, Any]:
    """Return the options under which today's readers give the samples that the run had."""
    options, grid = reading_options(data, size), data.input_shape[1:]
    if data.channel_axis == "first" and len(grid) == 3:
        # Volumes recorded this too, and as an option it makes a TIFF's pages its channels.
        options["channel_axis"] = None
    if not knows_spacing and data.corruption is None and len(grid) <= 3:
        options["size"] = grid  # All files were padded to one size: no resampling and no patches.
        options["dataset_json"] = False
    return options
