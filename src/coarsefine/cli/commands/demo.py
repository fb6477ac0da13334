"""`coarsefine demo`: a short run on generated images, and what it saved."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from coarsefine import models
from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.options import DemoOptions
from coarsefine.comparison.compare import run_comparison
from coarsefine.comparison.record import check_folder
from coarsefine.comparison.trials import Workload
from coarsefine.config.comparison import CompareOptions
from coarsefine.config.training import Recipe, TrainConfig
from coarsefine.data.standardise import Standardiser
from coarsefine.io.description import Description
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import Run, train_model
from coarsefine.tasks.base import KnownTargets
from coarsefine.tasks.labels import Classification
from coarsefine.training.preparation import TrainingData

EDGE, TRAIN, VAL = 128, 4000, 800
LADDER = 0.5, 1.6, 2.5
"""The baselines' other budgets, as multiples of the default method's."""
LETTERS = "ABCDEFGHJKLMNPRSTUVY"
TILT = 20
"""The most that a letter is turned, in degrees."""


def letters(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return images and labels of capitals of random size, position, angle and colour."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(LETTERS), size=count)
    images = np.empty((count, EDGE, EDGE, 3), np.uint8)
    fonts = [ImageFont.load_default(size) for size in range(70, 120, 5)]
    for row, label in enumerate(labels):
        ink = Image.new("L", (EDGE, EDGE))
        centre = rng.uniform(0.35, 0.65, 2) * EDGE
        font = fonts[rng.integers(len(fonts))]
        ImageDraw.Draw(ink).text(tuple(centre), LETTERS[label], 255, font, "mm", stroke_width=2)
        blotches = Image.fromarray(rng.integers(0, 170, (12, 12, 3), np.uint8))
        image = blotches.resize((EDGE, EDGE), Image.Resampling.BILINEAR)
        colour = tuple(rng.integers(130, 256, 3).tolist())
        image.paste(colour, mask=ink.rotate(rng.uniform(-TILT, TILT), Image.Resampling.BILINEAR))
        images[row] = np.asarray(image)
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)


def run(options: DemoOptions) -> None:
    out = Path(options.out or tempfile.mkdtemp(prefix="coarsefine-demo-")).expanduser()
    check_folder(out)
    print_status(
        f"1. A small ResNet gets {options.seconds:g} s to learn the {len(LETTERS)} letters in "
        f"{TRAIN:,} generated images of {EDGE}×{EDGE}."
    )
    workload = _workload()
    trained = _train(workload, options, out / "run")
    print_status("\n2. How long does training at full resolution need to match that?")
    race = CompareOptions(
        methods=["auto"],
        seconds=options.seconds,
        seeds=1,
        tries=[],
        ladder=LADDER,
        out=out,
        overwrite=options.overwrite,
    )
    print_result(
        f"{run_comparison(workload, race, resume=False)}\n"
        "The total gain is over AdamW at full resolution. The method gain is over the same "
        "optimizer at full resolution.\nThis was one short run. For tuned figures on your own "
        "data, see 'coarsefine compare --help'.\n\n"
        f"The model reads {trained.metrics['accuracy']:.1%} of {VAL:,} new images right.\n"
        f"Report: {out / 'run' / 'report.html'}\nPlot:   {out / 'compare.png'}"
    )


def _workload() -> Workload:
    train, val = letters(TRAIN, seed=0), letters(VAL, seed=1)
    description = Description(Classification("classify", len(LETTERS)), [3, EDGE, EDGE], [])
    standardiser = Standardiser.measure(train[0].numpy())
    data = TrainingData(train, val, standardiser=standardiser, targets=KnownTargets(list(LETTERS)))
    make_model = partial(models.build, **models.design(None, description, {}))
    return Workload(make_model, data, Recipe(batch_size=32))


def _train(workload: Workload, options: DemoOptions, out: Path) -> Run:
    config = TrainConfig.of(
        workload.recipe, seconds=options.seconds, out=out, overwrite=options.overwrite
    )
    with RunOutput(config) as output:
        return train_model(workload.model(0), workload.data, output.resolved_config(), output)
