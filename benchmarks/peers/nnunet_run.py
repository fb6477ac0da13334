"""One shortened run of nnU-Net v2, in an environment that has it. Its last line is JSON.

The plan, network, augmentation, optimizer and prediction are nnU-Net's own. Its learning rate falls
over the given steps, and only those are timed: it would augment on other cores.
"""

import json
import os
import random
import shutil
import sys
import time
from argparse import ArgumentParser
from pathlib import Path

import nibabel
import numpy as np
import torch

DATASET, NAME, CONFIGURATION = 1, "Dataset001_Volumes", "3d_fullres"


def prepare(data: Path, work: Path, factor: int) -> str:
    """Plan and preprocess for cells that are `factor` times as long. Return the plan's name."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    raw, ready, plan = work / "raw" / NAME, work / "preprocessed" / NAME, f"coarser{factor}"
    if not (ready / "splits_final.json").exists():
        split = copy_cases(data, raw)
        api.extract_fingerprints([DATASET], num_processes=1)
        (ready / "splits_final.json").write_text(json.dumps([split]))
    if not (done := ready / f"{plan}.done").exists():
        zooms = nibabel.load(next((raw / "imagesTr").iterdir())).header.get_zooms()
        spacing = [factor * float(length) for length in reversed(zooms)]
        api.plan_experiment_dataset(
            DATASET, overwrite_target_spacing=spacing, overwrite_plans_name=plan
        )
        api.preprocess_dataset(DATASET, plan, [CONFIGURATION], [1])
        done.touch()
    return plan


def copy_cases(data: Path, raw: Path) -> dict[str, list[str]]:
    """Write the volumes in nnU-Net's layout, and return the names in each split."""
    split = {"train": [], "val": []}
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True, exist_ok=True)
    for part, names in split.items():
        images, masks = (sorted(one.iterdir()) for one in sorted((data / part).iterdir()))
        for image, mask in zip(images, masks, strict=True):
            names.append(f"{part}{len(names)}")
            shutil.copy(image, raw / "imagesTr" / f"{names[-1]}_0000.nii")
            shutil.copy(mask, raw / "labelsTr" / f"{names[-1]}.nii")
    description = {
        "channel_names": {"0": "MRI"},
        "labels": {"background": 0, "structure": 1},
        "numTraining": sum(map(len, split.values())),
        "file_ending": ".nii",
    }
    (raw / "dataset.json").write_text(json.dumps(description))
    return split


def train(plan: str, steps: int, seed: int, is_scored: bool) -> dict[str, float]:
    from nnunetv2.run.run_training import get_trainer_from_args

    os.environ.update(nnUNet_n_proc_DA="0")  # It then augments in this process, with its seed.
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    trainer = get_trainer_from_args(
        NAME, CONFIGURATION, 0, plans_identifier=plan, device=torch.device("cpu")
    )
    trainer.num_epochs = steps  # Its learning rate changes once an epoch.
    trainer.on_train_start()
    trainer.network.train()
    times = []
    for step in range(steps):
        trainer.lr_scheduler.step(step)
        batch, start = next(trainer.dataloader_train), time.perf_counter()
        trainer.train_step(batch)
        times.append(time.perf_counter() - start)
    if not is_scored:
        return {"seconds": round(min(times), 3)}
    trainer.perform_actual_validation()
    summary = json.loads(Path(trainer.output_folder, "validation/summary.json").read_text())
    return {"dice": round(summary["foreground_mean"]["Dice"], 4)}


def main(words: list[str]) -> None:
    parser = ArgumentParser(description=__doc__)
    for name in ("data", "work"):
        parser.add_argument(name, type=Path)
    for name in ("factor", "steps", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--scored", action="store_true", help="give its Dice, and not its time")
    args = parser.parse_args(words)
    os.environ |= {f"nnUNet_{n}": str(args.work / n) for n in ("raw", "preprocessed", "results")}
    os.environ |= {"nnUNet_n_proc_DA": "1", "nnUNet_def_n_proc": "1"}
    torch.set_num_threads(1)
    plan = prepare(args.data, args.work, args.factor)
    print(json.dumps(train(plan, args.steps, args.seed, args.scored)))


if __name__ == "__main__":
    main(sys.argv[1:])
