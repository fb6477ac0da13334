"""`coarsefine demo`: a short comparison on generated images."""

import sys
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from coarsefine import models
from coarsefine.cli.options import DemoOptions
from coarsefine.comparison.compare import run_comparison
from coarsefine.comparison.trials import Workload
from coarsefine.config.comparison import CompareOptions
from coarsefine.config.training import Recipe
from coarsefine.data.standardise import Standardiser
from coarsefine.errors import check_positive
from coarsefine.io.description import Description
from coarsefine.tasks.task import Task
from coarsefine.training.preparation import TrainingData

EDGE, TRAIN, VAL = 128, 4000, 800
LETTERS = "ABCDEFGHJKLMNPRSTUVY"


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
        image.paste(colour, mask=ink.rotate(rng.uniform(-100, 100), Image.Resampling.BILINEAR))
        images[row] = np.asarray(image)
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)


def run(options: DemoOptions) -> None:
    check_positive("seconds", options.seconds)
    print(
        f"A small ResNet learns to read the letter in {TRAIN:,} generated {EDGE}×{EDGE} images.\n"
        f"The default method gets {options.seconds:g} s. How long does plain training need to "
        "match it?",
        file=sys.stderr,
        flush=True,
    )
    train, val = letters(TRAIN, seed=0), letters(VAL, seed=1)
    design = models.design(
        None, Description(Task("classify", len(LETTERS)), [3, EDGE, EDGE], []), {}
    )
    data = TrainingData(train, val, standardiser=Standardiser.measure(train[0].numpy()))
    workload = Workload(partial(models.build, **design), data, Recipe(batch_size=32))
    comparison = CompareOptions(
        methods=["auto"],
        seconds=options.seconds,
        seeds=1,
        tries=[],
        ladder=(0.5, 2, 4),
        out=options.out,
        overwrite=options.overwrite,
    )
    print(run_comparison(workload, comparison, resume=False))
    print("This was one seed. For tuned figures on your own data, run 'coarsefine compare DATA'.")
