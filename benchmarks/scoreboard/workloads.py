"""The scoreboard's workloads: their data, frozen targets, and the baselines' tries."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

TINY_STEPS, TINY_BATCH, TINY_SECONDS = 6, 4, 0.1


class Setting(NamedTuple):
    lr: float
    batch_size: int
    steps: int
    """Of its tuning run. All tries of a baseline take about equally long."""
    crop: int = 0
    """The edge of its random crops, or of its patches if the samples differ in size."""
    flags: str = ""
    """For `timm_run.py`. Or as YAML: a method's options, `widths`, `resolution`, `slices`, or
    `shrink`, the factor by which samples are shrunk for a network whose head has a fixed size.
    """


class Baseline(NamedTuple):
    tries: list[Setting]
    first_multiple: float = 1
    """The first budget with which it goes for the target, as a multiple of its tuning run."""
    method: str = "plain"
    """The arms of `papers` are tuned and counted as baselines are, but have a paper's method."""
    optimizer: str | None = None
    """By default AdamW for the arm `adamw`, and otherwise the product's."""
    is_deeper: bool = False
    """Whether it has the built-in network for full resolution, and not that for a coarse grid."""
    resolution: str | float = "full"
    """The arm `expert` stays on this grid, unless a try's flags name another."""
    last_multiple: float = math.inf
    """The multiple of its tuning run past which it may stop: as a rule that of ten minutes."""
    ranks: int = 1
    """Of its timed runs. Its steps are counted in one process, which gives the same weights."""


@dataclass(frozen=True)
class Workload:
    title: str
    data: str
    metric: str
    target: float | None
    """It is set from `doublings` before any other arm runs, and never changed."""
    doublings: int
    """How often the tuning run of `target_arm` is doubled to find where it converges."""
    first_seconds: float
    """The product's first budget."""
    baselines: dict[str, Baseline]
    optimizer: str = "muon"
    """The one that the product chooses here."""
    options: dict = field(default_factory=dict)
    """Those of `coarsefine train`, for every arm. `flip` and `loss` are stated where the stored
    runs were made with other values than the command's defaults. Without them, tune and run anew.
    """
    tiny_options: dict = field(default_factory=dict)
    """Those that differ at the tiny size."""
    product_options: dict = field(default_factory=dict)
    """Those that the product is given, although they are not its defaults."""
    slices: int = 0
    """The depth of a baseline's patches, for volumes of a few thick slices."""
    samples: int = 0
    """The number of training samples, if only the first are used."""
    timing_steps: int = 400
    """A whole schedule of this length prices the steps of an arm whose steps differ in cost."""
    target_arm: str = "adamw"
    is_noisy: bool = False
    """Whether its metric moves more between seeds than doubling a budget adds. Then it gets no
    ratio, and the arms' held-out losses are compared after `first_seconds`.
    """

    def shrunk(self) -> "Workload":
        """Return it at the tiny size: one short try for each baseline."""
        baselines = {}
        for arm, baseline in self.baselines.items():
            first = baseline.tries[0]
            short = first._replace(batch_size=min(first.batch_size, TINY_BATCH), steps=TINY_STEPS)
            baselines[arm] = baseline._replace(tries=[short], first_multiple=1)
        lengths = {"doublings": 0, "first_seconds": TINY_SECONDS, "timing_steps": TINY_STEPS}
        options = self.options | self.tiny_options
        return replace(self, baselines=baselines, options=options, **lengths)


def around(
    lrs: list[float], steps: dict[int, int], crop: int = 0, flags: str = ""
) -> list[Setting]:
    """Return each rate at the first batch size of `steps`, and the second rate at the others."""
    first, *others = steps
    tries = [Setting(lr, first, steps[first], crop, flags) for lr in lrs]
    return tries + [Setting(lrs[1], size, steps[size], crop, flags) for size in others]


FIVE_LEVELS = "widths: [8, 16, 32, 64, 128]"
SIX_LEVELS = "widths: [8, 16, 32, 64, 128, 128]"
SEVEN_LEVELS = "widths: [8, 16, 32, 64, 128, 128, 128]"
DARCY_MEAN_SQUARE, DARCY256_MEAN_SQUARE = 1.970, 2.172
"""That of the validation targets, which turns a relative error into an MSE."""

WORKLOADS = {
    "atrium": Workload(
        "Left atrium MRI, about 180×140×88",
        "atrium",
        "dice",
        target=0.9,
        doublings=0,
        first_seconds=12,
        baselines={
            "adamw": Baseline(
                around([1e-3, 3e-3, 9e-3], {2: 105, 1: 200, 4: 53}, 80, FIVE_LEVELS),
                first_multiple=40 / 9,
                last_multiple=5,
            ),
            "same-optimizer": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {2: 200, 4: 105}, 64, FIVE_LEVELS),
                    Setting(1e-2, 2, 440, 48, FIVE_LEVELS),
                    Setting(1e-2, 2, 105, 80, FIVE_LEVELS),
                ],
                first_multiple=40 / 9,
                last_multiple=10,
            ),
            "expert": Baseline(
                [
                    *around([1e-2, 2e-2, 4e-2], {2: 460, 1: 760, 4: 240}, 32, "slices: 16"),
                    Setting(5e-3, 2, 460, 32, "slices: 16"),
                    Setting(2e-2, 2, 180, 32, "slices: 16, widths: [16, 32, 64, 128]"),
                    Setting(2e-2, 2, 240, 32, f"resolution: 2, {FIVE_LEVELS}"),
                ],
                first_multiple=1.5,
                resolution=4,
            ),
        },
        target_arm="same-optimizer",
    ),
    "camvid": Workload(
        "CamVid, 192×256",
        "camvid",
        "mean_iou",
        target=0.52,
        doublings=0,
        first_seconds=26,
        baselines={
            "adamw": Baseline(
                [
                    *around([1e-3, 3e-3, 9e-3], {2: 700, 4: 380, 1: 1250}, flags=FIVE_LEVELS),
                    *around([3e-4, 1e-3], {4: 380, 8: 200}, flags=FIVE_LEVELS),
                ],
                first_multiple=7,
                last_multiple=7,
            ),
            "same-optimizer": Baseline(
                [
                    *around([1e-2, 2e-2, 4e-2], {2: 620, 4: 360, 1: 1000}, flags=FIVE_LEVELS),
                    Setting(2e-2, 2, 540, flags=SIX_LEVELS),
                    Setting(2e-2, 4, 850, 128, FIVE_LEVELS),
                    Setting(2e-2, 2, 350, flags="widths: [16, 32, 64, 128, 128]"),
                ],
                first_multiple=20 / 9,
                last_multiple=15,
            ),
            "expert": Baseline(
                [
                    *around([1e-2, 2e-2, 4e-2], {8: 620, 4: 950, 16: 360}),
                    Setting(2e-2, 4, 850, flags=f"resolution: 2, {FIVE_LEVELS}"),
                ],
                resolution=4,
            ),
        },
        options={"ignore_index": 11, "flip": True},
        target_arm="same-optimizer",
    ),
    "darcy-flow": Workload(
        "Darcy flow, 128×128",
        "darcy.npz",
        "mse",
        target=round(0.03**2 * DARCY_MEAN_SQUARE, 6),
        doublings=0,
        first_seconds=6,
        baselines={
            "adamw": Baseline(
                around([1e-3, 3e-3, 9e-3], {8: 1500, 4: 2800, 16: 790}, flags=SIX_LEVELS),
            ),
            "same-optimizer": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {8: 360, 4: 520, 16: 200}, flags=SIX_LEVELS),
                    Setting(1e-2, 8, 410, flags=FIVE_LEVELS),
                    Setting(2.5e-3, 8, 360, flags=SIX_LEVELS),
                ],
                last_multiple=20,
            ),
            "expert": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {16: 450, 8: 650, 32: 270, 64: 150}),
                    Setting(1e-2, 8, 450, flags=f"resolution: 2, {FIVE_LEVELS}"),
                ],
                resolution=4,
            ),
        },
        target_arm="same-optimizer",
    ),
    "darcy256": Workload(
        "Darcy flow, 256×256",
        "darcy256.npz",
        "mse",
        target=round(0.03**2 * DARCY256_MEAN_SQUARE, 6),
        doublings=0,
        first_seconds=7,
        baselines={
            "adamw": Baseline(
                around(
                    [1e-3, 3e-3, 9e-3], {8: 1300, 4: 2500, 16: 660, 32: 335}, flags=SEVEN_LEVELS
                ),
                last_multiple=2.3,
            ),
            "same-optimizer": Baseline(
                [
                    *around([2.5e-3, 5e-3, 1e-2], {8: 540, 4: 1000, 16: 280}, flags=SEVEN_LEVELS),
                    Setting(5e-3, 8, 570, flags=SIX_LEVELS),
                ]
            ),
            "expert": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {32: 270, 16: 450, 64: 150}),
                    Setting(1e-2, 8, 450, flags=f"resolution: 4, {FIVE_LEVELS}"),
                ],
                resolution=8,
            ),
        },
        target_arm="same-optimizer",
    ),
    "flowers": Workload(
        "Flowers, 320 px",
        "flowers",
        "accuracy",
        target=0.85,
        doublings=2,
        first_seconds=40,
        baselines={
            # A rate of 5e-4 is level with 1e-3 in runs as short as these, and was not raced.
            "adamw": Baseline(
                around([1e-3, 2e-3, 4e-3], {32: 480, 16: 900, 64: 245}),
                first_multiple=5,
                is_deeper=True,
                last_multiple=5,
            ),
            "same-optimizer": Baseline(
                around([5e-3, 1e-2, 2e-2], {32: 620, 16: 1070, 64: 330, 128: 170}),
                first_multiple=2,
                is_deeper=True,
                last_multiple=10,
            ),
            "expert": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {64: 270, 32: 480}),
                    Setting(1e-2, 64, 510, flags="resolution: 4"),
                    Setting(1e-2, 64, 140, flags="resolution: 2"),
                ],
                first_multiple=4,
                resolution=2.86,
                last_multiple=14,
            ),
        },
        options={"size": [320]},
        tiny_options={"size": [64]},
        target_arm="same-optimizer",
    ),
    "blood": Workload(
        "Blood cells, boxes in 480×640",
        "blood",
        "map",
        target=0.53,
        doublings=3,
        first_seconds=16,
        baselines={
            "adamw": Baseline(
                around([1e-3, 3e-3, 9e-3], {2: 400, 4: 205, 1: 750}), 10, last_multiple=15
            ),
            "same-optimizer": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {2: 400, 4: 205, 1: 750}),
                    Setting(1e-2, 4, 600, crop=288),
                    Setting(4e-2, 2, 400),
                ],
                4,
                last_multiple=15,
            ),
            "expert": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {4: 500, 2: 850, 8: 270}),
                    Setting(1e-2, 4, 760, flags="resolution: 2.83"),
                ],
                1.5,
                resolution=2,
            ),
        },
        product_options={"resolution": "auto"},
        target_arm="same-optimizer",
    ),
    "imagenette": Workload(
        "Imagenette, 128 px",
        "imagenette128",
        "accuracy",
        target=0.85,
        doublings=0,
        first_seconds=75,
        baselines={
            "adamw": Baseline(around([1e-3, 2e-3, 4e-3], {32: 2000, 16: 3700, 64: 1030}), 7 / 3),
            "same-optimizer": Baseline(
                around([5e-3, 1e-2, 2e-2], {32: 1000, 16: 1750, 64: 540, 128: 280}), 2.5
            ),
            # Half of the edge is ahead in runs as short as these, but levels off under 83%.
            "expert": Baseline(
                around([5e-3, 1e-2, 2e-2, 4e-2], {64: 480, 32: 870, 128: 250}),
                first_multiple=3,
                resolution=1.33,
                last_multiple=4.5,
            ),
            "timm": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {64: 600, 32: 1050, 128: 320}),
                    Setting(1e-2, 64, 600, flags="--least-area 0.5"),
                    Setting(4e-2, 64, 600),
                    Setting(1e-2, 64, 480, flags="--first-size 64"),
                    Setting(2e-2, 64, 600, flags="--power 0.7"),
                    Setting(2e-2, 64, 480, flags="--first-size 64 --power 0.7"),
                    Setting(2e-2, 64, 340, flags="--first-size 96 --power 0.7"),
                ],
                3.5,
            ),
        },
    ),
    "imagenette224": Workload(
        "Imagenette, 224 px, with MONAI's ResNet-10",
        "imagenette224",
        "accuracy",
        target=0.86,
        doublings=3,
        first_seconds=180,
        baselines={
            "adamw": Baseline(
                around([1e-3, 2e-3, 4e-3, 5e-4], {32: 320, 16: 620, 64: 165}), 8, last_multiple=8
            ),
            "same-optimizer": Baseline(
                around([5e-3, 1e-2, 2e-2, 4e-2], {32: 310, 16: 580, 64: 160}), 8
            ),
            # 128 px is ahead in runs as short as these, but has only 84% after four times as long.
            "expert": Baseline(
                around([1e-2, 2e-2, 4e-2], {32: 520, 16: 930, 64: 275}),
                first_multiple=4,
                resolution=1.4,
                last_multiple=4,
            ),
        },
        options={"model": "benchmarks.networks:monai_resnet"},
        product_options={"resolution": "auto"},
        target_arm="same-optimizer",
    ),
    "solar": Workload(
        "Solar cells, 300 px",
        "solar",
        "balanced_accuracy",
        target=None,
        doublings=1,
        first_seconds=45,
        baselines={
            "adamw": Baseline(
                around([3e-5, 1e-4, 3e-4, 1e-3], {32: 1200, 16: 2300, 64: 620}), is_deeper=True
            ),
            "same-optimizer": Baseline(
                around([1e-3, 3e-3, 9e-3], {32: 300, 16: 540, 64: 160}), is_deeper=True
            ),
        },
        is_noisy=True,
    ),
    "ecg": Workload(
        "ECG, 8,192 samples",
        "ecg.npz",
        "accuracy",
        target=0.78,
        doublings=2,
        first_seconds=7,
        baselines={
            "adamw": Baseline(around([1e-3, 3e-3, 9e-3], {32: 500, 16: 850, 64: 270, 128: 140})),
            "same-optimizer": Baseline(
                around([5e-3, 1e-2, 2e-2], {32: 160, 16: 260, 64: 90}), 1.75
            ),
            "expert": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {32: 260, 16: 380, 64: 160}),
                    Setting(1e-2, 32, 380, flags="resolution: 4"),
                ],
                resolution=2,
                last_multiple=2.3,
            ),
        },
    ),
    "cosmology": Workload(
        "Simulated cosmology, 32³",
        "boxes.h5",
        "mse",
        target=0.1,
        doublings=1,
        first_seconds=26,
        baselines={
            # Most tries with small batches sit on a plateau near 0.166.
            "adamw": Baseline(
                around([6e-4, 2e-3, 6e-3], {8: 1600, 4: 3000, 16: 840, 32: 430, 64: 220})
            ),
            "same-optimizer": Baseline(
                around([1.25e-3, 2.5e-3, 5e-3], {16: 200, 8: 380, 32: 105, 4: 700})
            ),
            # Its error need not fall with a longer run, so it starts with a short one.
            "expert": Baseline(
                [
                    *around([2.5e-3, 5e-3, 1e-2], {32: 750, 16: 1300, 64: 400}, flags="shrink: 2"),
                    Setting(1.25e-3, 32, 750, flags="shrink: 2"),
                ],
                first_multiple=4 / 9,
                last_multiple=1,
            ),
        },
        options={"model": "cosmoflow", "loss": "mse"},
    ),
    "cosmology64": Workload(
        "Simulated cosmology, 64³",
        "boxes64.h5",
        "mse",
        target=0.13,
        doublings=0,
        first_seconds=45,
        baselines={
            # After ten minutes, a quarter of these steps, every try is on a plateau near 0.19.
            "adamw": Baseline(
                around([3e-4, 1e-3, 3e-3], {32: 400, 16: 800, 64: 200}), last_multiple=1
            ),
            "same-optimizer": Baseline(
                around([1.25e-3, 2.5e-3, 5e-3, 1e-2], {16: 200, 8: 390, 32: 100})
            ),
            "expert": Baseline(
                around([2.5e-3, 5e-3, 1e-2], {16: 480, 8: 880, 32: 250}, flags="shrink: 2"),
                first_multiple=8 / 27,
                last_multiple=1,
            ),
        },
        options={"model": "cosmoflow"},
        target_arm="same-optimizer",
    ),
    "denoise": Workload(
        "Denoising photos",
        "photos",
        "psnr",
        target=30.5,
        doublings=2,
        first_seconds=13,
        baselines={
            "adamw": Baseline(around([7.5e-4, 1.5e-3, 3e-3], {1: 3600, 2: 1840}), 4),
            "same-optimizer": Baseline(
                [
                    *around([2e-3, 4e-3, 8e-3], {8: 900, 4: 1350, 16: 520}, crop=32),
                    Setting(4e-3, 16, 1250, crop=16),
                    Setting(4e-3, 4, 520, crop=64),
                ],
                2,
            ),
            # Half of the edge cannot hold the detail that the target needs.
            "expert": Baseline([Setting(4e-3, 2, 900)], 2, resolution=2, last_multiple=2),
        },
        options={"task": "denoise", "patch": [128]},
        tiny_options={"patch": [64]},
    ),
    "fine-tuning": Workload(
        "Fine-tuning ResNet-18 on the flowers, 224 px",
        "flowers",
        "accuracy",
        target=0.9,
        doublings=1,
        first_seconds=40,
        baselines={
            "adamw": Baseline(
                around([4e-4, 1e-3, 2.5e-3], {16: 135, 8: 260, 32: 68, 64: 34}), last_multiple=2.3
            ),
            "expert": Baseline(
                [
                    *around([4e-4, 1e-3, 2.5e-3], {32: 36, 16: 70, 64: 18}),
                    Setting(1e-3, 32, 68, flags="resolution: 2"),
                ],
                first_multiple=2.25,
                resolution=1.4,
                last_multiple=2.3,
            ),
        },
        optimizer="adamw",
        options={"model": "benchmarks.networks:pretrained", "size": [224]},
        tiny_options={"model": "benchmarks.networks:untrained", "size": [64]},
    ),
    "nuclei": Workload(
        "Nuclei, of differing sizes",
        "nuclei",
        "dice",
        target=0.75,
        doublings=2,
        first_seconds=11,
        baselines={
            "adamw": Baseline(
                [
                    *around([3e-4, 1e-3, 3e-3], {16: 750, 32: 400}, crop=32),
                    Setting(1e-3, 8, 400, crop=64),
                    Setting(1e-3, 32, 700, crop=24),
                    Setting(1e-3, 8, 1250, crop=32),
                ],
                2,
            ),
            "same-optimizer": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {16: 350, 8: 560, 32: 200}, crop=32),
                    Setting(1e-2, 8, 200, crop=64),
                    Setting(2.5e-3, 16, 350, crop=32),
                ]
            ),
            "expert": Baseline(
                around([2.5e-3, 5e-3, 1e-2], {16: 350, 8: 560, 32: 200}, crop=32),
                first_multiple=1.5,
                resolution=2,
                last_multiple=1.5,
            ),
        },
        options={"flip": True},
    ),
    "heart": Workload(
        "Heart MRI, of differing sizes",
        "heart",
        "dice",
        target=0.83,
        doublings=3,
        first_seconds=17,
        baselines={
            "adamw": Baseline(
                [
                    Setting(1e-3, 16, 155, crop=32),
                    Setting(3e-3, 16, 155, crop=32),
                    Setting(1e-3, 8, 140, crop=48),
                    Setting(3e-3, 8, 140, crop=48),
                    Setting(1e-3, 4, 155, crop=64),
                    Setting(1e-3, 2, 300, crop=64),
                    Setting(1e-3, 2, 135, crop=96),
                    Setting(1e-3, 32, 80, crop=32),
                    Setting(3e-4, 16, 155, crop=32),
                ],
                8,
            ),
            "same-optimizer": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {16: 150, 8: 270, 32: 80}, crop=32),
                    Setting(5e-3, 8, 270, crop=32),
                ],
                3,
            ),
            "expert": Baseline(
                [
                    *around([5e-3, 1e-2, 2e-2], {4: 190, 2: 330, 8: 100}, crop=32),
                    Setting(1e-2, 8, 100, 32, "resolution: 2"),
                ],
                first_multiple=2,
                resolution=4,
                last_multiple=3,
            ),
        },
        slices=8,
    ),
    "neuron": Workload(
        "Simulated neuron traces, 8 kHz",
        "traces.h5",
        "mse",
        target=0.009,
        doublings=3,
        first_seconds=45,
        baselines={
            "adamw": Baseline(
                around([1.25e-4, 2.5e-4, 5e-4, 1e-3], {64: 400, 32: 700, 128: 220}), 3.5
            ),
            "same-optimizer": Baseline(around([1e-3, 2e-3, 5e-3], {64: 250, 128: 150, 256: 85}), 2),
            "expert": Baseline(
                around([1e-3, 2e-3, 4e-3], {128: 520, 64: 850, 256: 290}, flags="shrink: 2")
            ),
        },
        options={"model": "neuron-inverter", "loss": "mse"},
    ),
}
