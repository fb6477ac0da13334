"""The constants of `auto`, each with its evidence. docs/auto.md says how they are used."""

# One target a sample

LADDER = ((4, 0.05), (2.83, 0.13), (2, 0.27), (1.41, 0.33), (1, 0.22))
"""Each stage's factor over the last stage's, and its share. From Imagenette at 128 px."""
HALVINGS = ((4, 0.2), (2, 0.65), (1, 0.15))
"""The same for volumes. From cosmology at 32³."""
AMPLE_GAIN, SMOOTH = 2.5, 0.9
"""A ladder that multiplies the steps by less than this is used only if its coarsest grid keeps this
share of the inputs' variance. From CIFAR-10 and the ECG, where it loses."""
ENOUGH_SAMPLES = 100_000
"""A run ends on the finest grid on which its budget buys so many samples. From the flowers."""
SMALLEST_FINAL_EDGE = 96
"""But not on a smaller grid than this, nor on one that keeps less than `SMOOTH`."""
HEAD_STEPS, MOST_HEAD_SHARE, HEAD_LR_FACTOR = 50, 0.25, 10
"""A pretrained model's last layer first learns alone, for so many steps and so much faster."""

# Maps

KEPT_BY_MOST, KEPT_BY_LARGEST = 0.9, 0.965
"""A grid holds the targets if the median class keeps the first of these through a round trip, and
holds the largest structures if some class keeps the second."""
VIEWS, AMPLE_STEPS = (0.4, 1.8), 2000
DICE_ERROR, FIELD_ERROR = 0.1, 0.01
WINDOW = 32
"""A window has this edge on the coarsest grid that holds the largest structures. From the atrium,
the nuclei and denoising."""
STEP_CELLS = {1: 2**14, 2: 2**14, 3: 2**15}
FEWEST_WINDOWS = {1: 8, 2: 8, 3: 2}
"""The smallest step, by the number of axes. From CamVid, the nuclei, the atrium and the heart."""
ENOUGH_STEPS = 1000
"""A budget that buys more steps goes to a finer grid, to larger steps or to a refiner."""
WHOLE_SHARE = 0.3
"""A model that sees all of its input ends with this share on whole samples."""
