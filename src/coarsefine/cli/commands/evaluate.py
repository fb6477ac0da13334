"""`coarsefine evaluate`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from coarsefine.cli.options import EvaluateOptions, JsonOptions, OpenOptions
from coarsefine.cli.own_model import build_own
from coarsefine.inference.evaluating import evaluate
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.models import MODELS
from coarsefine.report.formatting import metrics_text
from coarsefine.runtime.files import to_json


def open_run(path: Path, options: OpenOptions) -> TrainedRun:
    """Load a run, with the user's own model if `--model` names one."""
    make_model = None
    if options.model is not None and options.model not in MODELS:
        make_model = partial(build_own, options.model)
    trained = TrainedRun.open(path, make_model, options.device)
    key = options.input_key or trained.reading.input_key
    reading = replace(trained.reading, channel_axis=options.channel_axis, input_key=key)
    return replace(trained, reading=reading)


def run(
    folder: Path, path: Path, options: EvaluateOptions, opening: OpenOptions, output: JsonOptions
) -> None:
    trained = open_run(folder, opening)
    reading = replace(
        trained.reading,
        target_key=options.target_key or trained.reading.target_key,
        targets=options.targets,
    )
    found = evaluate(trained, path, reading, options.split)
    if output.json:
        print(to_json(found, indent=2))
    else:
        print(f"{found['samples']:,} samples ({found['split']}): {metrics_text(found['metrics'])}")
