"""`coarsefine inspect`."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from coarsefine.cli.options import JsonOptions
from coarsefine.config.reading import ReadOptions
from coarsefine.data.columns import Column, blocks_of, spread_values
from coarsefine.data.regions import samples_of
from coarsefine.data.rows import Array
from coarsefine.data.store import Store
from coarsefine.errors import format_shape
from coarsefine.io.catalogue import Split, spatial_axes
from coarsefine.io.description import Description
from coarsefine.io.labels import label_chunks
from coarsefine.io.loading import load
from coarsefine.report.formatting import corruption_text, number
from coarsefine.runtime.files import to_json

SHOWN_CLASSES = 40
SCANNED_VALUES = 2**31
ORIGINS = {"val": "given", "test": "the test split", "seeded": "a seeded split of train"}


def run(path: Path, output: JsonOptions, reading: ReadOptions) -> None:
    loaded = load(path, reading, Store())
    data, task = loaded.description, loaded.description.task
    pairs = {"train": loaded.train} | ({"val": loaded.val} if loaded.val else {})
    classes = data.class_names or [str(label) for label in range(task.classes or 0)]
    facts = {
        "layout": loaded.catalogue.layout,
        "task": data.task_name,
        "corruption": asdict(data.corruption) if data.corruption else None,
        "input_shape": data.input_shape,
        "input_dtype": loaded.train[0].dtype.name,
        "patches": data.patches,
        "spacing": data.spacing,
        "target_shape": data.target_shape,
        "target_names": data.target_names,
        "channel_axis": data.channel_axis,
        "classes": classes or None,
        "ignore_index": task.ignored,
        "background": task.background if task.has_label_maps else None,
        "mean": data.input_mean,
        "std": data.input_std,
        "notes": [*loaded.catalogue.notes],
        "validation": loaded.val_origin,
        "splits": {name: _split_facts(pair, data) for name, pair in pairs.items()},
    }
    print(to_json(facts, indent=2) if output.json else _text(facts, task.spatial))


def _split_facts(split: Split, data: Description) -> dict[str, Any]:
    (inputs, targets), dims = split, spatial_axes(split)
    facts = {"samples": len(inputs), "range": _range(inputs, dims)}
    if data.patches:
        grids = np.array([sample.shape[1:] for sample in samples_of(inputs)])
        facts |= {"smallest": grids.min(0).tolist(), "largest": grids.max(0).tolist()}
    if data.task.classes is None:
        return facts | {"target_range": _range(targets, dims)}
    counts = np.zeros(data.task.classes, np.int64)
    for chunk in label_chunks(split):
        labels = chunk.long().flatten()
        counts += labels[labels != data.task.ignore_index].bincount(minlength=len(counts)).numpy()
    return facts | {"class_counts": counts.tolist()}


def _range(column: Column, dims: int) -> list[float]:
    """Return the lowest and the highest value, or those of an excerpt of very many."""
    parts: Iterable[Array] = blocks_of(column, dims, SCANNED_VALUES)
    if column.size > SCANNED_VALUES:
        parts = [spread_values(column, dims)]
    lows, highs = zip(
        *((np.fmin.reduce(x, None), np.fmax.reduce(x, None)) for x in parts), strict=True
    )
    return [float(np.fmin.reduce(lows)), float(np.fmax.reduce(highs))]


def _text(facts: dict[str, Any], spatial: bool) -> str:
    splits = facts["splits"]
    rows = {
        "Layout": facts["layout"],
        "Task": facts["task"],
        "Input": f"{format_shape(facts['input_shape'])} (channels first), {facts['input_dtype']}",
        "Target": format_shape(facts["target_shape"]),
    }
    if facts["patches"]:
        rows["Input"] = f"patches of {rows['Input']}"
    if facts["spacing"]:
        rows["Spacing"] = " × ".join(map(number, facts["spacing"])) + " mm"
    if facts["corruption"]:
        rows["Task"] += f": {corruption_text(facts['corruption'])}"
    if facts["target_names"]:
        rows["Target"] += f": {', '.join(facts['target_names'])}"
    for name, split in splits.items():
        rows[name.capitalize()] = f"{split['samples']:,} samples, values {_span(split['range'])}"
        if "smallest" in split:
            ends = dict.fromkeys(format_shape(split[end]) for end in ("smallest", "largest"))
            rows[name.capitalize()] += f", sizes {' to '.join(ends)}"
        if "target_range" in split:
            rows[name.capitalize()] += f", targets {_span(split['target_range'])}"
    if "val" in splits:
        rows["Val"] += f" ({ORIGINS[facts['validation']]})"
    if facts["ignore_index"] is not None:
        rows["Ignored"] = f"the label {facts['ignore_index']}"
    if facts["background"] is not None:
        rows["Dice"] = f"leaves out the background, {facts['classes'][facts['background']]}"
    lines = [f"{name:<9}{value}" for name, value in rows.items()]
    lines += [f"{'Note':<9}{note}" for note in facts["notes"]]
    if classes := facts["classes"]:
        unit = "cells" if spatial else "samples"
        lines.append(f"{'Classes':<9}{len(classes)}, with {unit} in {' and '.join(splits)}:")
        width = max(map(len, classes[:SHOWN_CLASSES]))
        for index, name in enumerate(classes[:SHOWN_CLASSES]):
            counts = "".join(f"{split['class_counts'][index]:>13,}" for split in splits.values())
            lines.append(f"  {name:<{width}}{counts}")
        if len(classes) > SHOWN_CLASSES:
            lines.append(f"  and {len(classes) - SHOWN_CLASSES} more; --json lists all")
    return "\n".join(lines)


def _span(ends: list[float]) -> str:
    return " to ".join(f"{end:.0f}" if end.is_integer() else number(end) for end in ends)
