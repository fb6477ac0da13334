"""coarsefine's defaults against MONAI's standard recipe, on the hippocampus volumes.

It prints the stored runs. With --data it first makes those that are missing.

MONAI has the network, loss and sampling of its segmentation tutorials, with a tuned learning rate
and a cosine decay. Both sides get one thread and the same split, with each volume standardised.
Each has its own network, so this compares whole recipes.
"""

import time
import warnings
from argparse import ArgumentParser, Namespace
from itertools import chain, islice, repeat

import numpy as np
import torch
from monai import data, inferers, losses, metrics, networks, transforms, utils

from benchmarks.internals import TUNING_SEED, load_workload
from benchmarks.peers.defaults import dice_in, table
from benchmarks.records import StoredRuns
from benchmarks.run_setup import Setup
from benchmarks.scoreboard.runs import one_core

PATCH, CLASSES, KEYS = (32, 32, 32), 3, ["image", "label"]
LEARNING_RATES, TUNING_STEPS = (1e-3, 3e-3, 1e-2, 3e-2), 200
STEPS, TIMING_STEPS = 1200, 60
WARM_UP = 10
"""MONAI's first steps are slower, and are not timed."""
SHARES = 1 / 3, 1 / 6
"""coarsefine's budgets, as shares of MONAI's time."""


def volumes(split) -> list[dict[str, torch.Tensor]]:
    return [
        {
            "image": torch.tensor(np.array(image[(...,)]), dtype=torch.float32),
            "label": torch.tensor(np.array(label[(...,)]), dtype=torch.float32)[None],
        }
        for image, label in zip(*split, strict=True)
    ]


def monai_run(workload, setup: Setup, lr: float, steps: int, seed: int) -> dict[str, float]:
    utils.set_determinism(seed)
    patch, warm_up = setup.size((PATCH, WARM_UP), tiny=((16, 16, 16), 1))
    crops = transforms.Compose(
        [
            transforms.SpatialPadd(KEYS, patch),
            transforms.FgBgToIndicesd("label"),
            transforms.RandCropByPosNegLabeld(
                KEYS,
                "label",
                patch,
                num_samples=4,
                fg_indices_key="label_fg_indices",
                bg_indices_key="label_bg_indices",
            ),
            transforms.SelectItemsd(KEYS),
        ]
    )
    cached = data.CacheDataset(volumes(workload.data.train), crops, progress=False)
    loader = data.DataLoader(cached, batch_size=2, shuffle=True)
    model = networks.nets.UNet(
        3, 1, CLASSES, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2, norm="batch"
    )
    loss = losses.DiceCELoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), steps)):
        if step == warm_up:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss(model(batch["image"].as_tensor()), batch["label"].as_tensor()).backward()
        optimizer.step()
        schedule.step()
    seconds = (time.perf_counter() - start) * steps / (steps - warm_up)

    dice = metrics.DiceMetric(include_background=False, num_classes=CLASSES)
    with torch.no_grad():
        for one in volumes(workload.data.val):
            output = inferers.sliding_window_inference(
                one["image"][None], patch, 4, model.eval(), mode="gaussian"
            )
            dice(output.argmax(1, keepdim=True), one["label"][None])
    utils.set_determinism(None)
    return {"dice": round(dice.aggregate().item(), 4), "seconds": round(seconds, 1)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--only", choices=["steps"], help="make only the runs that may share the machine"
    )


def run(setup: Setup, args: Namespace) -> dict:
    stored = StoredRuns(setup.results / "monai.json")
    if setup.data is not None:
        torch.set_num_threads(1)
        with warnings.catch_warnings(action="ignore"):
            make_runs(setup, stored, timed=args.only is None)
    return stored.runs


def make_runs(setup: Setup, stored: StoredRuns, timed: bool) -> None:
    workload = load_workload(setup.dataset("hippocampus"))
    rates = setup.size(LEARNING_RATES, tiny=LEARNING_RATES[:1])
    tuning_steps, steps, timing_steps = setup.size(
        (TUNING_STEPS, STEPS, TIMING_STEPS), tiny=(2, 3, 2)
    )

    def monai(name: str, figure: str, lr: float, steps: int, seed: int) -> float:
        def make() -> dict[str, float]:
            return {figure: monai_run(workload, setup, lr, steps, seed)[figure]}

        return stored.once(f"{name} steps, seed {seed}", make)[figure]

    def monai_dice(lr: float, steps: int, seed: int) -> float:
        return monai(f"MONAI, lr {lr}, {steps}", "dice", lr, steps, seed)

    best = max(rates, key=lambda lr: monai_dice(lr, tuning_steps, TUNING_SEED))
    for seed in setup.seeds:
        monai_dice(best, steps, seed)
    for seed in setup.seeds if timed else ():
        with one_core():
            short = monai(f"MONAI's time for {timing_steps}", "seconds", best, timing_steps, seed)
            for share in SHARES:
                seconds = setup.size(share * short * steps / timing_steps, tiny=0.1)
                name = f"coarsefine in 1/{1 / share:.0f} of it, seed {seed}"
                stored.once(name, dice_in, workload, seconds, seed)


markdown = table
