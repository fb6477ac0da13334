"""The constants of `auto`, each with the data that it comes from. docs/auto.md explains them.

`python -m benchmarks rules` tests the rules on other data.
"""

from typing import NamedTuple

FROZEN_NORMS_SHARE, FROZEN_NORMS_STEPS = 0.5, 3
"""With quantities as targets, batch norm is frozen for this share of the model's last stage, if
that is at least so many steps. From the neuron traces, and checked on cosmology and Darcy flow."""
STEPS_BEFORE_FREEZING = 65
"""The fewest steps that a model takes before that, since freezing it sooner raised the error. From
Darcy flow, and checked on the sizes of ellipses."""

# One class or vector a sample

LADDER = ((4, 0.05), (2.83, 0.13), (2, 0.27), (1.41, 0.33), (1, 0.22))
"""Each stage's factor over the last stage's, and its share. From Imagenette at 128 px."""
HALVINGS, LADDER_SAMPLES = ((4, 0.2), (2, 0.65), (1, 0.15)), 2000
"""The ladder for a budget that buys fewer samples than this on the last grid. From cosmology at
32³."""
COARSE_BATCH = 16
"""A smaller batch grows to this on a ladder's coarser grids, while it has no more cells than on the
last. From cosmology at 64³, and checked on the flowers."""
REFIT_STEPS, MOST_REFIT_SHARE = 100, 0.6
"""A quantity that is read from means over the grid takes so many steps to refit on a finer one. If
they are more than this share of the budget, there is no ladder. From the sizes of ellipses."""
AMPLE_GAIN, SMOOTH = 2.0, 0.99
"""A ladder that multiplies the samples by less than the first is used only if its coarsest grid
keeps the second, as a share of the inputs' variance. From the ECG, where a ladder loses."""
ENOUGH_SAMPLES, SMALLEST_FINAL_EDGE, LEAST_KEPT = 100_000, 96, 0.9
"""A run ends on the finest grid on which its budget buys so many samples, but on none with a
shorter edge than this, or that keeps less of the inputs' variance. From the flowers."""
SMALLEST_DEEPEST_MAP, LONGEST_STRIDE = 5, 32
"""An image's last grid leaves the model's smallest feature map at least the first as its edge. A
longer stride counts as the second. From Imagenette at 224 px, and checked on the flowers."""
HEAD_STEPS, HEAD_SHARE, HEAD_LR = 50, 0.25, 1e-2
"""A pretrained model's last layer first learns alone, for so many steps or this share, at up to
this learning rate. From fine-tuning ResNet-18."""

# Label maps and fields

KEPT_WELL, CONTEXT = 0.965, 32
"""A grid holds a class or a channel that keeps the first through a round trip. On the coarsest that
holds any, a model has to see so many cells across. From the atrium."""
SHARED_LAYOUT = 0.15
"""If the maps of different samples agree so well, context counts for more than small classes do.
From photographs of clothes and aerial images, which lie on either side."""
WHOLE_VIEW = 2 / 3
"""A model sees whole samples if it sees this much of their longest edge. From portraits."""
KEPT_BY_THIN = 0.75
"""Classes that keep less get their share of any budget on a refiner. From generated lines."""
LEAST_VIEW = 0.4
"""A model that sees less than this share of its context needs a coarser grid. From Darcy flow."""
AMPLE_STEPS = 2000
"""A budget that buys more steps goes partly to larger ones."""
RESTORING_STEPS = 200
"""A restoration gets smaller steps than the smallest below, if its budget would buy fewer than
these. From the MGE authors' networks."""
WHOLE_SHARE, WHOLE_STEPS = 0.3, 50
"""A model that sees all of its input ends with this share on the largest samples of which it buys
so many steps. From the heart, and from generated lines."""


class SmallestStep(NamedTuple):
    cells: int
    windows: int
    edge: int


SMALLEST_STEPS = {
    1: SmallestStep(2**14, 8, 32),
    2: SmallestStep(2**14, 8, 32),
    3: SmallestStep(2**15, 2, 16),
}
"""By the number of axes. From CamVid, the nuclei, the atrium and the heart."""


class Learning(NamedTuple):
    steps: int
    error: float


LEARNS_CLASSES, LEARNS_FIELDS = Learning(900, 0.1), Learning(350, 0.01)
"""A coarse model takes about so many steps to come down to this error, in Dice or relative to the
field. A refiner waits for that. From CamVid and Darcy flow."""
