"""`coarsefine demo`: a short race on generated images."""

import math
import sys
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from coarsefine import models
from coarsefine.cli.options import DemoOptions
from coarsefine.comparison.protocol import Rules, race
from coarsefine.comparison.trials import Workload
from coarsefine.data.augment import Augment
from coarsefine.data.description import Description
from coarsefine.data.standardise import Standardiser
from coarsefine.data.tasks import Task
from coarsefine.engine.recipe import Recipe
from coarsefine.errors import check_positive

EDGE, TRAIN, VAL = 128, 4000, 800
PETALS = (2, 3, 4, 5, 6, 7)


def flowers(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Flowers of any size, place, turn and colour on a blotched ground, classed by their petals."""

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, channels, 1, 1, generator=generator)

    labels = torch.randint(len(PETALS), (count,), generator=generator)
    axis = torch.linspace(-1, 1, EDGE)
    x, y = axis - uniform(-0.3, 0.3), axis[:, None] - uniform(-0.3, 0.3)
    angle = torch.tensor(PETALS)[labels].view(-1, 1, 1, 1) * torch.atan2(y, x)
    outline = uniform(0.35, 0.6) * (1 + uniform(0.2, 0.35) * (angle + uniform(0, math.tau)).cos())
    inside = ((outline - torch.hypot(x, y)) * EDGE).sigmoid()
    blotches = torch.randn(count, 3, 12, 12, generator=generator)
    ground = F.interpolate(blotches, (EDGE, EDGE), mode="bilinear")
    colour = F.normalize(uniform(-1, 1, channels=3), dim=1)
    images = 128 + 22 * ground + 70 * inside * colour
    return images.clamp(0, 255).to(torch.uint8, memory_format=torch.channels_last), labels


def dataset(count: int, seed: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    images, labels = zip(*(flowers(50, generator) for _ in range(count // 50)), strict=True)
    return torch.cat(images), torch.cat(labels)


def run(options: DemoOptions) -> None:
    check_positive("seconds", options.seconds)
    print(
        f"A small ResNet learns to count the petals in {TRAIN:,} generated {EDGE}×{EDGE} images.\n"
        f"The default method gets {options.seconds:g} s. How long does plain training need to "
        "match it?",
        file=sys.stderr,
        flush=True,
    )
    train, val = dataset(TRAIN, seed=0), dataset(VAL, seed=1)
    design = models.design(None, Description(Task("classify", len(PETALS)), [3, EDGE, EDGE], []))
    standardiser = Standardiser.measure(train[0].numpy())
    recipe = Recipe(lr=3e-3, batch_size=16, augment=Augment(), standardiser=standardiser)
    rules = Rules(
        ["auto"],
        options.seconds,
        seeds=1,
        tries=[],
        ladder=(0.5, 2, 4),
        out=options.out,
        resume=False,
        overwrite=options.overwrite,
    )
    print(race(Workload(partial(models.build, **design), train, val, recipe), rules))
    print("This was one seed. For tuned figures on your own data, run 'coarsefine compare DATA'.")
