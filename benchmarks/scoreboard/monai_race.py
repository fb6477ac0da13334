"""coarsefine's defaults against MONAI's standard recipe, on the hippocampus volumes. Prints JSON.

python benchmarks/scoreboard/monai_race.py DATA           make the missing runs, on an idle machine
python benchmarks/scoreboard/monai_race.py DATA --steps   only MONAI's runs by steps

MONAI has the network, loss and sampling of its segmentation tutorials, with a tuned learning rate
and a cosine decay. Both sides get one thread and the same split, with each volume standardised.
Each has its own network, so this compares whole recipes.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import torch
from monai import data, inferers, losses, metrics, networks, transforms, utils
from runs import RESULTS, assembled_workload, one_core
from workloads import WORKLOADS

import coarsefine as cf
from coarsefine.comparison.study import TUNING_SEED
from coarsefine.config.training import TrainConfig
from coarsefine.runs.output import RunOutput
from coarsefine.runs.run import train_model

STORED = RESULTS.with_name("monai.json")
PATCH, CLASSES, KEYS = (32, 32, 32), 3, ["image", "label"]
LEARNING_RATES, TUNING_STEPS = (1e-3, 3e-3, 1e-2, 3e-2), 200
STEPS, TIMING_STEPS, SEEDS = 1200, 60, (0, 1, 2)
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


def monai_run(workload, lr: float, steps: int, seed: int) -> dict[str, float]:
    utils.set_determinism(seed)
    crops = transforms.Compose(
        [
            transforms.SpatialPadd(KEYS, PATCH),
            transforms.FgBgToIndicesd("label"),
            transforms.RandCropByPosNegLabeld(
                KEYS,
                "label",
                PATCH,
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
        if step == WARM_UP:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss(model(batch["image"].as_tensor()), batch["label"].as_tensor()).backward()
        optimizer.step()
        schedule.step()
    seconds = (time.perf_counter() - start) * steps / (steps - WARM_UP)

    dice = metrics.DiceMetric(include_background=False, num_classes=CLASSES)
    with torch.no_grad():
        for one in volumes(workload.data.val):
            output = inferers.sliding_window_inference(
                one["image"][None], PATCH, 4, model.eval(), mode="gaussian"
            )
            dice(output.argmax(1, keepdim=True), one["label"][None])
    return {"dice": round(dice.aggregate().item(), 4), "seconds": round(seconds, 1)}


def product_run(workload, seconds: float, seed: int) -> dict[str, float]:
    quiet = {"evaluations": 1, "progress": False, "tuning": cf.Tuning(threads=1)}
    config = TrainConfig.of(workload.recipe, seconds=seconds, seed=seed, **quiet)
    with RunOutput(config) as output:
        run = train_model(workload.model(seed), workload.data, output.resolved_config(), output)
    return {"dice": round(run.metrics["dice"], 4), "seconds": round(run.seconds, 1)}


def once(name: str, make: Callable[..., dict[str, float]], *arguments, keep=("dice", "seconds")):
    """Return the stored result of a run, which is made first if there is none."""
    found = json.loads(STORED.read_text()) if STORED.exists() else {}
    if name not in found:
        result = make(workload, *arguments)
        found[name] = {key: result[key] for key in keep}
        STORED.write_text(json.dumps(found, indent=1) + "\n")
    return found[name]


def monai_dice(lr: float, steps: int, seed: int) -> float:
    name = f"MONAI, lr {lr}, {steps} steps, seed {seed}"
    return once(name, monai_run, lr, steps, seed, keep=["dice"])["dice"]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path, help="the folder that holds the data sets")
parser.add_argument(
    "--steps", action="store_true", help="make only runs that may share the machine"
)
args = parser.parse_args()

torch.set_num_threads(1)
warnings.simplefilter("ignore")
workload = assembled_workload(replace(WORKLOADS["heart"], data="hippocampus"), args.data)
best = max(LEARNING_RATES, key=lambda lr: monai_dice(lr, TUNING_STEPS, TUNING_SEED))
for seed in SEEDS:
    monai_dice(best, STEPS, seed)
for seed in () if args.steps else SEEDS:
    with one_core():
        name = f"MONAI's time for {TIMING_STEPS} steps, seed {seed}"
        timed = once(name, monai_run, best, TIMING_STEPS, seed, keep=["seconds"])
        for share in SHARES:
            budget = share * timed["seconds"] * STEPS / TIMING_STEPS
            once(f"coarsefine in 1/{1 / share:.0f} of it, seed {seed}", product_run, budget, seed)
print(STORED.read_text())
