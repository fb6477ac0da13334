"""Bringing a released summary, config or comparison up to date.

These files have had only format 1, and gained keys over time. The command's parser imports this
module, so it must not import torch.
"""

from typing import Any

from coarsefine.config.options import identity_of
from coarsefine.config.training import Recipe


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a summary, or a start event, with all of today's keys."""
    data = _migrate_data(summary["data"])
    added = {
        "loss": default_loss(data["task"]["kind"]),
        "evaluation_batch_size": summary["batch_size"],
        "patch": None,
        "resolution": None,
        "larger_windows": None,
    }
    return added | summary | {"data": data}


def _migrate_data(stored: dict[str, Any]) -> dict[str, Any]:
    added: dict[str, Any] = {
        **dict.fromkeys(("rate", "spacing", "fitting", "nodata", "mask_values")),
        **dict.fromkeys(("unlabelled_value", "input_range", "inputs")),
        **dict.fromkeys(("own_scale", "patches", "channel_files", "scales_outputs"), False),
    }
    data = added | stored
    data.pop("split_digest", None)  # `splits` reads it from the file.
    data["task"] = {"multi_label": False, "probabilities": False, "background": 0} | data["task"]
    choices = {
        **dict.fromkeys(("alpha", "masks_beside", "objects", "unpack"), False),
        "exif": True,
        "unit_channels": [],
        "resample": data["spacing"] is not None,
        "nodata_tags": data.get("missing") is not None,
    }
    data["choices"] = choices | data.get("choices", {})
    data["missing"] = bool(data.get("missing"))
    return data


def default_loss(task: str) -> str:
    """Return the built-in loss of a task from before there was a choice."""
    return "cross-entropy" if task in ("classify", "segment") else "mse"


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's config.yaml so that it repeats the run. At first there was only AdamW."""
    if config.get("lr") is None:  # A learning rate asks for AdamW by itself.
        return {"optimizer": "adamw"} | config
    return config


def migrate_comparison(record: dict[str, Any], tries_set_sizes: bool) -> dict[str, Any]:
    """Return the contents of compare.json with all of today's keys.

    The usual batch sizes were not recorded at first. The trials show them, unless the option
    `tries` set their sizes.
    """
    setup = identity_of(Recipe) | {"resolution": "full"} | record["setup"]
    setup.setdefault("built-in loss", default_loss(setup["task"]))
    setup["average"] = bool(setup["average"])
    sizes: dict[str, int] = {}
    for trial in () if tries_set_sizes else record["trials"]:
        sizes[trial["arm"]] = max(trial["batch_size"], sizes.get(trial["arm"], 0))
    usual = {arm: {"lr": None, "batch_size": size} for arm, size in sizes.items()}
    return {"widening": 0, "usual": usual} | record | {"setup": setup}
