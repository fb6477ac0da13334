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
from coarsefine.tasks.labels import Segmentation
from coarsefine.training.preparation import TrainingData

EDGE, TRAIN, VAL = 512, 160, 16
LADDER = (4,)
"""The baselines' other budget, as a multiple of the default method's."""
LETTERS = "AEGKORSZ"
TILT = 20
"""The most that a letter is turned, in degrees."""


def letters(count: int, edge: int, seed: int, contrast: int = 40) -> tuple[Tensor, Tensor]:
    """Return images of a capital of random size, position, angle and colour, and their masks.

    A mask has the letter's number on its cells, and 0 elsewhere. The letter is up to `contrast`
    brighter than its ground. By default that is less than the ground's own blotches and noise, so
    no threshold finds it.
    """
    rng = np.random.default_rng(seed)
    images, masks = (
        np.empty((count, edge, edge, 3), np.uint8),
        np.empty((count, edge, edge), np.uint8),
    )
    fonts = [ImageFont.load_default(round(share * edge)) for share in np.linspace(0.55, 0.9, 8)]
    for row in range(count):
        label, ink = rng.integers(len(LETTERS)), Image.new("L", (edge, edge))
        centre, font = rng.uniform(0.35, 0.65, 2) * edge, fonts[rng.integers(len(fonts))]
        draw = ImageDraw.Draw(ink)
        draw.text(tuple(centre), LETTERS[label], 255, font, "mm", stroke_width=edge // 40)
        ink = ink.rotate(rng.uniform(-TILT, TILT), Image.Resampling.BILINEAR)
        is_ink = np.asarray(ink) > 127
        blotches = Image.fromarray(rng.integers(90, size=(12, 12, 3), dtype=np.uint8))
        image = np.array(blotches.resize((edge, edge), Image.Resampling.BILINEAR), np.int16)
        image[is_ink] += rng.integers(contrast // 4, contrast, 3, np.int16)
        images[row] = (image + rng.integers(125, size=image.shape, dtype=np.int16)).clip(max=255)
        masks[row] = is_ink * (label + 1)
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(masks)


def run(options: DemoOptions) -> None:
    out = Path(options.out or tempfile.mkdtemp(prefix="coarsefine-demo-")).expanduser()
    check_folder(out)
    print_status(
        f"1. A UNet gets {options.seconds:g} s to outline a faint letter in each of {TRAIN} "
        f"noisy, generated images of {EDGE}×{EDGE}."
    )
    workload = _workload()
    trained = _train(workload, options, out / "run")
    print_status("\n2. How long does a deeper UNet need at full resolution to match that?")
    race = CompareOptions(
        methods=["auto"],
        seconds=options.seconds,
        seeds=1,
        tries=[],
        expert=False,
        ladder=LADDER,
        metric="mean_iou",
        out=out,
        overwrite=options.overwrite,
    )
    print_result(
        f"{run_comparison(workload, race, resume=False)}\n"
        "The total gain is over AdamW at full resolution. The method gain is over the same "
        "optimizer at full resolution.\nThis was one short run, and nothing was tuned. For tuned "
        "figures on your own data, see 'coarsefine compare --help'.\n\n"
        f"On {VAL} new images, at full size, the model has a mean IoU of "
        f"{trained.metrics['mean_iou']:.2f}.\n"
        f"Report: {out / 'run' / 'report.html'}\nPlot:   {out / 'compare.png'}"
    )


def _workload() -> Workload:
    splits = letters(TRAIN, EDGE, seed=0), letters(VAL, EDGE, seed=1)
    train, val = ((images, masks.clamp(max=1)) for images, masks in splits)
    names, grid = ["background", "letter"], [EDGE, EDGE]
    description = Description(Segmentation("segment", len(names)), [3, *grid], grid)
    standardiser = Standardiser.measure(train[0].numpy())
    data = TrainingData(train, val, standardiser=standardiser, targets=KnownTargets(names))
    usual, deeper = (
        partial(models.build, **models.design(None, description, {}, may_stay_coarse))
        for may_stay_coarse in (True, False)
    )
    return Workload(usual, data, Recipe(loss="dice-ce"), make_deeper_model=deeper)


def _train(workload: Workload, options: DemoOptions, out: Path) -> Run:
    config = TrainConfig.of(
        workload.recipe,
        seconds=options.seconds,
        evaluations=4,
        out=out,
        overwrite=options.overwrite,
    )
    with RunOutput(config) as output:
        return train_model(workload.model(0), workload.data, output.resolved_config(), output)
