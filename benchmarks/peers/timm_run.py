"""One run of timm's own training script on Imagenette, with its Muon and its progressive sizes.

The scoreboard starts this in timm's environment, and reads the JSON that it prints. timm gets what
the other arms have: our network, decoded images in memory, one thread, the channels-last layout,
bfloat16 where the CPU has it, an allocator that keeps freed memory, and no clock on evaluation.
Where the CPU has no bfloat16, timm's Muon is put in float32, or it would take half of the time.
"""

import argparse
import importlib
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.internals import ResNet, cpu_has_bfloat16, layer_sizes, process_tuned
from coarsefine import Tuning

EDGE, CLASSES = 128, 10
SIZES = (32, 48, 64, 80, 96, 128)
EPOCHS = 20
"""timm moves its sizes once an epoch, so a run of any length is cut into this many."""


class Decoded(torch.utils.data.Dataset):
    """A timm dataset's images, decoded once. timm's loader sets the transform."""

    def __init__(self, dataset) -> None:
        self.samples, self.transform = [dataset[i] for i in range(len(dataset))], None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int):
        image, label = self.samples[index]
        return (image if self.transform is None else self.transform(image)), label


def steps_an_epoch(args: argparse.Namespace) -> int:
    return max(1, round(args.steps / EPOCHS))


def flags(args: argparse.Namespace, output: str) -> list[str]:
    sizes = " ".join(str(size) for size in SIZES if size >= args.first_size)
    schedule = f"poly --decay-rate {args.power}" if args.power else "cosine"
    text = f"""
        --val-split val --num-classes {CLASSES} --img-size {EDGE} --crop-pct 1 --device cpu
        --workers 0 --no-prefetcher --log-interval 1000 --channels-last --seed {args.seed}
        --opt nmuon --lr {args.lr} --weight-decay 0.05 --batch-size {args.batch_size}
        --epochs {EPOCHS} --train-batches-per-epoch {steps_an_epoch(args)}
        --sched {schedule} --sched-on-updates --warmup-epochs 1 --val-interval {EPOCHS}
        --train-img-sizes {sizes} --train-size-schedule progressive
        --train-size-random-mix {args.random_mix}
        --scale {args.least_area} 1 --color-jitter 0 --train-interpolation bilinear
    """
    half = ["--amp", "--amp-dtype", "bfloat16"] if cpu_has_bfloat16() else []
    return ["--data-dir", str(args.data), "--output", output, *text.split(), *half]


def train(args: argparse.Namespace) -> dict[str, float]:
    sys.path.insert(0, str(args.timm))
    script = importlib.import_module("train")
    if not cpu_has_bfloat16():
        muon = importlib.import_module("timm.optim.muon")
        iterate = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
        muon.zeropower_via_newtonschulz = iterate
    create_dataset, train_epoch, validate = (
        script.create_dataset,
        script.train_one_epoch,
        script.validate,
    )
    result = {"seconds": 0.0, "steps": EPOCHS * steps_an_epoch(args)}

    def timed_epoch(*arguments, **options):
        start = time.perf_counter()
        metrics = train_epoch(*arguments, **options)
        result["seconds"] += time.perf_counter() - start
        return metrics

    def noted_validation(*arguments, **options):
        metrics = validate(*arguments, **options)
        result["accuracy"] = metrics["top1"] / 100
        return metrics

    script.create_model = lambda *_, **__: ResNet(2, 3, [CLASSES], **layer_sizes((EDGE, EDGE)))
    script.create_dataset = lambda *names, **options: Decoded(create_dataset(*names, **options))
    script.create_loader = partial(script.create_loader, persistent_workers=False)
    script.train_one_epoch, script.validate = timed_epoch, noted_validation
    with tempfile.TemporaryDirectory() as output, process_tuned(Tuning(threads=1), cuda=False):
        sys.argv[1:] = flags(args, output)
        script.main()
    return result


def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timm", type=Path, help="a clone of timm's repository")
    parser.add_argument("data", type=Path)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--least-area", type=float, default=0.8, help="of a random crop")
    parser.add_argument(
        "--random-mix", type=float, default=0, help="the share of steps at any size"
    )
    parser.add_argument("--power", type=float, help="of a polynomial decay, in place of the cosine")
    parser.add_argument("--first-size", type=int, default=SIZES[0], choices=SIZES)
    for name in ("--batch-size", "--steps", "--seed"):
        parser.add_argument(name, type=int, required=True)
    print(json.dumps(train(parser.parse_args(words))))


if __name__ == "__main__":
    main(sys.argv[1:])
