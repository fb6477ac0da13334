"""Tiny seeded trainings that use only the public surface, and what each of them computes.

    python tests/golden.py before.npz                        # on one commit
    python tests/golden.py after.npz --against before.npz    # on another

shows whether the two compute the same, bit for bit. That holds only on one machine and one build of
torch.

A result is a dict of vectors: the final `weights`, the curve of `losses`, and where the job has
them its final `metrics`, `stages`, `reviews`, `allocations` and `passes`. The jobs state their
rate, batch size and optimizer, so they outlast a change of those defaults. Those named `defaults-*`
use the defaults that go with AdamW.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf
from coarsefine.cli.main import main

CONV = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
NORM = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
POOL = {1: nn.AdaptiveAvgPool1d, 2: nn.AdaptiveAvgPool2d, 3: nn.AdaptiveAvgPool3d}
FIXED = {"threads": 1, "layout": "channels-first", "mixed_precision": False, "compile": False}
METRICS = ("accuracy", "loss", "mae", "mean_iou", "mse", "psnr", "ssim")
ADAMW = partial(torch.optim.AdamW, betas=(0.8, 0.99), weight_decay=0.05)
AUGMENT = cf.Augment(flip=(-1,), shift=0.125)


# Data and initial weights come from NumPy, because torch's normal draws depend on the processor.


def waves(count, grid, seed=0):
    """Smooth samples of one channel, between -1 and 1, with a little noise."""
    rng = np.random.default_rng(seed)
    axes = np.stack(np.meshgrid(*((np.arange(n) + 0.5) / n for n in grid), indexing="ij"))
    slopes = rng.normal(0, 4, (count, len(grid)))
    phases = rng.uniform(0, 6, (count, *[1] * len(grid)))
    smooth = np.sin(np.tensordot(slopes, axes, 1) + phases)
    return torch.from_numpy(0.9 * smooth + rng.uniform(-0.1, 0.1, smooth.shape))[:, None]


def classes(count=30, grid=(32, 32), seed=0):
    labels = torch.arange(count) % 2
    return waves(count, grid, seed) + (2 * labels - 1).view(-1, 1, *[1] * len(grid)), labels


def vectors(count=30, grid=(32, 32), seed=0):
    inputs = waves(count, grid, seed)
    return inputs, torch.stack([inputs.flatten(1).mean(1), inputs.flatten(1).std(1)], 1)


def label_maps(count=30, grid=(32, 32), seed=0):
    """Three classes, and a different number of unlabelled cells in every other sample."""
    inputs = waves(count, grid, seed)
    labels = torch.bucketize(inputs[:, 0], torch.tensor([-0.3, 0.3], dtype=torch.float64))
    for sample in range(0, count, 2):
        labels[sample, : 1 + sample % 7] = 255
    return inputs, labels


def fields(count=30, grid=(32, 32), seed=0):
    inputs = waves(count, grid, seed)
    return inputs, inputs.square() - 0.5 * inputs.roll(1, -1)


def offsets(count=30, grid=(32, 32), seed=0):
    """Fields whose gradients vary between samples and not between grids, so coarse levels pay."""
    inputs = waves(count, grid, seed)
    return inputs, inputs + 2 * (2 * (torch.arange(count) % 2) - 1).view(-1, 1, 1, 1)


def clean(count=30, grid=(32, 32), seed=0):
    return (waves(count, grid, seed) + 1) / 2


class Dropout(nn.Module):
    """`nn.Dropout` draws other masks where torch is built without MKL."""

    def forward(self, x):
        return x * torch.where(torch.rand_like(x) < 0.2, 0.0, 1.25) if self.training else x


def network(*layers):
    model, rng = nn.Sequential(*layers).double(), np.random.default_rng(0)
    for layer in model:
        if isinstance(layer, (nn.Linear, *CONV.values())):
            bound = layer.weight[0].numel() ** -0.5
            for parameter in layer.parameters():
                parameter.data = torch.from_numpy(rng.uniform(-bound, bound, parameter.shape))
    return model


def block(dims, inputs, outputs, stride=1):
    """A bias before batch norm has no gradient but rounding noise, which AdamW would amplify."""
    return CONV[dims](inputs, outputs, 3, stride, 1, bias=False), NORM[dims](outputs), nn.Tanh()


def pooled(dims=2):
    return network(*block(dims, 1, 3), POOL[dims](1), nn.Flatten(), nn.Linear(3, 2))


def flat():
    """For 32×32: batch norm, dropout, and a head whose size depends on the grid."""
    return network(*block(2, 1, 2, 2), nn.AvgPool2d(4), nn.Flatten(), Dropout(), nn.Linear(32, 2))


def deep():
    """For 16×16. It is cut after its first block, the layer named 2."""
    body = *block(2, 1, 2), *block(2, 2, 2, 2), nn.AvgPool2d(2)
    return network(*body, nn.Flatten(), Dropout(), nn.Linear(32, 2))


def dense(dims=2, outputs=1):
    return network(CONV[dims](1, 3, 3, padding=1), nn.Tanh(), CONV[dims](3, outputs, 3, padding=1))


def upscaler():
    return network(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 4, 1), nn.PixelShuffle(2))


def mesh_free():
    torch.manual_seed(0)
    return network(cf.MeshFreeConv(2, 1, 3, width=2.0), nn.Tanh(), nn.Conv2d(3, 1, 1))


def as_vector(values):
    return np.array(list(values), dtype=np.float64)


def flattened(state):
    return torch.cat([state[name].double().flatten() for name in sorted(state)]).numpy()


def outcome(state, summary, events):
    """Events of the kind `loss` are left out, since the clock decides when they are written."""
    losses, reviews, allocations, stages = [], [], [], []
    for event in events:
        if event["event"] == "evaluation":
            losses.append(event["metrics"]["loss"])
        elif event["event"] == "handover":
            losses += [*event["before"], event["after"]]
        elif event["event"] == "decision":
            reviews += [event[key] for key in ("step", "loss", "shuffled_loss", "finer_loss")]
        elif event["event"] == "allocation":
            allocations += [event["step"], *event["batches"], *event["variances"]]
    for stage in summary["stages"]:
        stages += [*stage["grid"], *(stage["window"] or ())]
        stages += [stage["steps"], stage["ranks"], stage["work_units"]]
    metrics = [summary["metrics"][name] for name in METRICS if name in summary["metrics"]]
    curves = {
        "losses": losses,
        "metrics": metrics,
        "stages": stages,
        "reviews": reviews,
        "allocations": allocations,
    }
    found = {name: as_vector(values) for name, values in curves.items() if values}
    return {"weights": flattened(state), **found}


def fitted(make_model, make_data, method, *, grid=(32, 32), loader=None, loss=None, **options):
    """A call of `fit`. With a `loss`, the result also has its value in each training pass."""
    events, passes = [], []

    def recording(outputs, targets):
        value = loss(outputs, targets)
        if events and value.requires_grad:  # The probe's passes come before the first event.
            passes.append(value.item())
        return value

    model, train, val = make_model(), make_data(30, grid), make_data(10, grid, seed=1)
    usual = {
        "steps": 24,
        "batch_size": None if loader else 6,
        "lr": 0.01,
        "optimizer": ADAMW,
        "seed": 0,
        "evaluations": 6,
        "tuning": cf.Tuning(**FIXED),
    }
    run = cf.fit(
        model,
        loader(train) if loader else train,
        val,
        method=method,
        loss=recording if loss else None,
        device="cpu",
        progress=False,
        callbacks=[events.append],
        **usual | options,
    )
    result = outcome(model.state_dict(), run.summary, events)
    return result | ({"passes": as_vector(passes)} if loss else {})


def job(*arguments, **options):
    return partial(fitted, *arguments, **options)


def own_order(data):
    """A loader that has to be iterated as it is, and whose last batch is short."""
    order = np.random.default_rng(0).permutation(len(data[0])).tolist()
    return DataLoader(TensorDataset(*data), 8, sampler=order, collate_fn=stacked)


def stacked(samples):
    return tuple(torch.stack(part) for part in zip(*samples, strict=True))


def shuffled(data):
    return DataLoader(TensorDataset(*data), 6, shuffle=True)


def own_loop(make_model, make_data, method, loss, **options):
    torch.manual_seed(0)
    model, losses = make_model(), []
    optimizer = ADAMW(model.parameters(), lr=0.01)
    loader = cf.CoarseLoader(
        shuffled(make_data()), model, optimizer, epochs=5, method=method, **options
    )
    for _ in range(5):
        for inputs, targets in loader:
            value = loss(model(inputs), targets)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            losses.append(value.item())
    return {"weights": flattened(model.state_dict()), "losses": as_vector(losses)}


def under_lightning(make_model, make_data, method, loss):
    import lightning  # It is slow to import, and the ranks do not need it.

    from coarsefine.lightning import CoarseToFine

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = make_model(), []

        def training_step(self, batch):
            value = loss(self.net(batch[0]), batch[1])
            self.losses.append(value.item())
            return value

        def configure_optimizers(self):
            return ADAMW(self.parameters(), lr=0.01)

    torch.manual_seed(0)
    module = Module()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Lightning's advice depends on the machine.
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=5, callbacks=[CoarseToFine(method)], barebones=True
        )
        trainer.fit(module, shuffled(make_data()))
    return {"weights": flattened(module.net.state_dict()), "losses": as_vector(module.losses)}


def command():
    """`train` on a folder of images. The built-in networks are float32."""
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "images"), Path(scratch, "run")
        inputs, labels = classes(20)
        for number, (sample, label) in enumerate(zip(inputs, labels.tolist(), strict=True)):
            (folder := data / ("dark", "light")[label]).mkdir(parents=True, exist_ok=True)
            cells = (60 * sample[0] + 128).round().byte().numpy()
            Image.fromarray(cells).save(folder / f"{number}.png")
        options = (
            "--method progressive --steps 16 --evaluations 4 --seed 0 --device cpu --model resnet "
            "--lr 0.003 --batch-size 6 --weight-decay 0.05 --label-smoothing 0.1 --flip "
            "--shift 0.0625 --standardise --val-fraction 0.2 --split-seed 0 --threads 1 "
            "--layout channels-first --no-mixed-precision --no-compile"
        )
        model = "--model-options={widths: [2, 3]}"
        assert main(["train", str(data), "--out", str(out), model, *options.split()]) == 0
        summary = json.loads((out / "summary.json").read_text())
        events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
        return outcome(load_file(out / "model.safetensors"), summary, events)


def layers(coupling, **options):
    method = cf.LayerParallel(coupling, cuts=["2"], **options)
    return job(deep, classes, method, grid=(16, 16), augment=AUGMENT, steps=30)


def unrelated_labels(count, grid, seed=0):
    """Each sample comes once with either label, so no grid can teach anything."""
    return waves(count // 2, grid, seed).repeat_interleave(2, 0), torch.arange(count) % 2


DENOISE = cf.Restoration("denoise", noise=0.1, value_range=(0, 1))
SUPER_RESOLVE = cf.Restoration("super-resolve", scale=2, value_range=(0, 1))
INPAINT = cf.Restoration("inpaint", missing=0.25, hole=4, blur=1.0, value_range=(0, 1))
LAYERED = {
    "layers-streaming": layers("streaming"),
    "layers-streaming-progressive": layers("streaming", progressive=cf.Progressive([2])),
    "layers-penalty": layers("penalty", downsample=2),
    "layers-augmented-lagrangian": layers("augmented-lagrangian"),
}
ONE_PROCESS = {
    "auto-reviewed": job(pooled, classes, "auto", steps=180, augment=AUGMENT),
    "auto-gives-up": job(pooled, unrelated_labels, "auto", steps=180, lr=0.001),
    "auto-denoise": job(dense, clean, "auto", task=DENOISE, grid=(40, 40)),
    "plain-1d": job(partial(pooled, 1), vectors, "plain", grid=(64,), loss=F.smooth_l1_loss),
    "plain-channels-last": job(
        flat, classes, "plain", tuning=cf.Tuning(**FIXED | {"layout": "channels-last"})
    ),
    "progressive-flat": job(flat, classes, "progressive", augment=AUGMENT, loss=F.cross_entropy),
    "progressive-3d": job(
        partial(dense, 3), fields, cf.Progressive([2], shares=[3, 1]), grid=(12, 12, 8), steps=12
    ),
    "progressive-segment": job(
        partial(dense, 2, 3),
        label_maps,
        "progressive",
        ignore_index=255,
        augment=AUGMENT,
        accumulate=2,
        batch_size=3,
    ),
    "progressive-scheduler": job(
        flat,
        vectors,
        "progressive",
        steps=None,
        epochs=5,
        lr=None,
        optimizer=partial(torch.optim.SGD, lr=0.02, momentum=0.9),
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, steps
        ),
    ),
    "progressive-own-loader": job(
        flat, classes, "progressive", loader=own_order, steps=None, epochs=6, loss=F.cross_entropy
    ),
    "mrt": job(flat, classes, "mrt", loss=F.cross_entropy),
    "mrmf-aligned": job(flat, vectors, cf.MRMF(2, dense_share=0.2), steps=40, loss=F.mse_loss),
    "mrmf-published": job(flat, classes, cf.MRMF(1, fusion="published"), loss=F.cross_entropy),
    "mrmf-1d": job(partial(pooled, 1), vectors, "mrmf", grid=(128,), steps=None, epochs=8),
    "mge-published": job(dense, clean, cf.MGE(3, allocation="published"), task=DENOISE, steps=12),
    "mge-flat": job(
        flat, classes, cf.MGE(2, allocation="published"), steps=12, loss=F.cross_entropy
    ),
    "mge-adaptive": job(dense, offsets, "mge", grid=(64, 64), batch_size=8, steps=14),
    "full-multiscale-published": job(
        mesh_free, fields, cf.FullMultiscale(3, schedule="published"), batch_size=3, steps=14
    ),
    "full-multiscale-adaptive": job(
        dense, clean, "full-multiscale", task=INPAINT, batch_size=2, steps=70
    ),
    "windows-super-resolve": job(upscaler, clean, cf.Windows([8, 12]), task=SUPER_RESOLVE),
    "windows-segment": job(
        partial(dense, 2, 3), label_maps, cf.Windows([8, 16], factors=[2, 1]), ignore_index=255
    ),
    **LAYERED,
    "own-loop-cached": partial(own_loop, flat, classes, "progressive", F.cross_entropy),
    "own-loop-uncached": partial(own_loop, flat, vectors, "progressive", F.mse_loss, cache=False),
    "own-loop-windows": partial(own_loop, dense, fields, "windows", F.mse_loss),
    "own-loop-windows-uncached": partial(
        own_loop, dense, fields, cf.Windows([8, 16]), F.mse_loss, cache=False
    ),
    "lightning": partial(under_lightning, flat, classes, "progressive", F.cross_entropy),
    "lightning-windows": partial(under_lightning, dense, fields, "windows", F.mse_loss),
    "command": command,
    "defaults-classify": job(flat, classes, "auto", optimizer="adamw", lr=None, batch_size=None),
    "defaults-denoise": job(
        dense, clean, "auto", task="denoise", optimizer="adamw", lr=None, batch_size=None, steps=12
    ),
}
TWO_RANKS = {
    "ranks-progressive": job(flat, classes, "progressive", augment=AUGMENT, batch_size=7),
    "ranks-segment": job(partial(dense, 2, 3), label_maps, "plain", ignore_index=255, steps=12),
    "ranks-mrmf-aligned": job(flat, vectors, cf.MRMF(1, dense_share=0.2)),
    "ranks-mrmf-published": job(flat, classes, cf.MRMF(1, fusion="published")),
    "ranks-mge": job(dense, clean, cf.MGE(2, allocation="published"), task=DENOISE, steps=12),
    **{f"ranks-{name}": layered for name, layered in LAYERED.items()},
}


def result_of(name):
    with warnings.catch_warnings():
        if "layers" in name:  # On one process, with uneven stages, they save no time.
            warnings.simplefilter("ignore", cf.CoarsefineWarning)
        return (ONE_PROCESS | TWO_RANKS)[name]()


def results_on_two_ranks():
    """Starts this file once on two ranks, over loopback. Returns the first rank's results."""
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    launcher = sys.executable, "-m", "torch.distributed.run", *place, "--nproc-per-node=2"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "ranks.npz")
        done = subprocess.run(
            [*launcher, __file__, out], env=environment, capture_output=True, text=True, timeout=240
        )
        assert done.returncode == 0, done.stderr[-6000:]
        return load(out)


def save(path, results):
    arrays = {f"{name}/{part}": v for name, parts in results.items() for part, v in parts.items()}
    np.savez_compressed(path, **arrays)


def load(path):
    results = {}
    with np.load(path) as arrays:
        for key, values in arrays.items():
            name, part = key.split("/")
            results.setdefault(name, {})[part] = values
    return results


def differences(ours, theirs):
    """A line for each job whose two results are not the same bit for bit."""
    for name in sorted(ours.keys() | theirs.keys()):
        first, second, found = ours.get(name, {}), theirs.get(name, {}), []
        for part in sorted(first.keys() | second.keys()):
            a, b = first.get(part, np.empty(0)), second.get(part, np.empty(0))
            if len(a) != len(b):
                found.append(f"{part} has {len(a)} values against {len(b)}")
            elif a.tobytes() != b.tobytes():
                found.append(f"{part} by up to {np.abs(a - b).max():.1e}")
        if found:
            yield f"{name}: {', '.join(found)}"


def script():
    parser = argparse.ArgumentParser(description="Runs the golden jobs.")
    parser.add_argument("out", type=Path, help="The .npz file to write.")
    parser.add_argument("--against", type=Path, help="Earlier results, to compare bit for bit.")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        results = {name: result_of(name) for name in TWO_RANKS}
        if os.environ["RANK"] == "0":
            save(arguments.out, results)
        return 0

    logging.disable(logging.INFO)  # Lightning's
    earlier = load(arguments.against) if arguments.against else None
    results = {name: result_of(name) for name in ONE_PROCESS} | results_on_two_ranks()
    save(arguments.out, results)
    print(f"Ran {len(results)} jobs with {Path(cf.__file__).parent}")
    if earlier is None:
        return 0
    different = list(differences(results, earlier))
    print("\n".join(different) or f"All are the same as in {arguments.against}, bit for bit.")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(script())
