"""The MGE authors' Full-Multiscale against ours and against the defaults, on their four tasks.

It prints the stored runs. With --data and --clone it first makes those that are missing, which
needs torchvision, pandas and the machine to itself.

Their losses, networks and optimizer run at 64 px, with a finest batch of 4 and a 25th of their
steps, on enlarged CIFAR-10 images.
"""

import io
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR

import coarsefine as cf
from benchmarks import internals
from benchmarks.peers.mge_tasks import NAMES, DoublingBatches, Task, make_task
from benchmarks.records import StoredRuns, markdown_table
from benchmarks.run_setup import SEEDS, MissingRequirementError, Setup
from benchmarks.scoreboard.runs import one_core

EDGE, BATCH, STEPS = 64, 4, (80, 40, 20, 10)
"""The batch is that of the finest level, and the steps are each stage's, from the coarsest."""
IMAGES = 2000, 64
THEIRS, PUBLISHED = "their code", "our published form"
SHARES = {"auto in their time": 1, "auto in half of it": 1 / 2}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clone", type=Path, help="of ahxmeds/multiscale-gradient-estimation")
    parser.add_argument("--tasks", nargs="+", choices=NAMES, default=NAMES)


def images(setup: Setup) -> list[torch.Tensor]:
    data = internals.load_workload(setup.dataset("cifar10_subset.npz")).data
    splits = zip((data.train, data.val), IMAGES, strict=True)
    small = (torch.tensor(x[:count]).contiguous() / 127.5 - 1 for (x, _), count in splits)
    return [F.interpolate(x, setup.size(EDGE, tiny=32), mode="bilinear") for x in small]


def their_run(task: Task, steps: tuple[int, ...], seed: int) -> dict[str, float]:
    """Follow their schedule, without the scoring that their scripts do after every step."""
    torch.manual_seed(seed)
    model, start = task.model(), time.perf_counter()
    optimizer = torch.optim.Adam(model.parameters(), task.lr)
    schedule = CosineAnnealingLR(optimizer, sum(steps))
    for levels, count in enumerate(steps):
        factor = 2 ** (len(steps) - 1 - levels)
        loader = DoublingBatches(task.their_samples, size := BATCH * factor)
        for _ in range(count):
            optimizer.zero_grad()
            with redirect_stdout(io.StringIO()):
                loss = task.their_loss(
                    model, loader, levels=levels, batch_size0=size, scale=1 / factor
                )
            loss.backward()
            optimizer.step()
            schedule.step()
    return figures(task, model, time.perf_counter() - start)


def our_run(task: Task, seed: int, **options) -> dict[str, float]:
    inputs, targets = task.val
    short = tuple(x[:2] for x in inputs), targets[:2]
    val = short if len(inputs) > 1 else (short[0][0], short[1])
    work = internals.python_workload(task.model, task.train, val, **task.options)
    run = internals.train(work, seed, tuning=cf.Tuning(threads=1), **options)
    return figures(task, run.model, run.seconds)


def published_run(task: Task, steps: tuple[int, ...], seed: int) -> dict[str, float]:
    method = cf.FullMultiscale(len(steps), schedule="published", restriction=task.restriction)
    recipe = {"optimizer": partial(torch.optim.Adam, lr=task.lr), "scheduler": CosineAnnealingLR}
    return our_run(task, seed, method=method, steps=sum(steps), batch_size=BATCH, **recipe)


def figures(task: Task, model: torch.nn.Module, seconds: float) -> dict[str, float]:
    return {"error": float(f"{task.error(model):.4g}"), "seconds": round(seconds, 1)}


def gradient_difference(task: Task) -> dict[str, float]:
    """Return the relative difference of the two gradients in denoising, on the same batches.

    Their decimation keeps the first of each pair of cells and ours the second, so here ours is
    shifted to theirs.
    """
    torch.manual_seed(0)
    model, levels = task.model(), len(STEPS) - 1
    for parameter in model.parameters():  # Their last layers start at zero.
        parameter.data += 0.05 * torch.randn_like(parameter)
    loader, rng = DoublingBatches(task.their_samples, BATCH), torch.get_rng_state()
    theirs = task.their_loss(model, loader, levels=levels, batch_size0=BATCH, scale=1)
    torch.set_rng_state(rng)  # Our augment draws what their function has drawn.
    batches = [task.options["augment"]((x, None), x) for x, _ in islice(loader, levels + 1)]
    ours = internals.telescoped_mse(model, batches)
    one, other = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
        for loss in (theirs, ours)
    )
    return {"difference": float(f"{(one - other).norm() / one.norm():.2g}")}


def run(setup: Setup, args: Namespace) -> dict:
    stored = StoredRuns(setup.results / "mge-authors.json")
    if setup.data is None:
        return stored.runs
    if args.clone is None:
        raise MissingRequirementError("--clone with the authors' code")
    torch.set_num_threads(1)
    steps = setup.size(STEPS, tiny=(2, 1))
    for name in args.tasks:
        with patch.object(sys, "path", [str(args.clone), *sys.path]):
            task = make_task(name, *images(setup))
        if name == "denoising":
            stored.once("the gradients in denoising", gradient_difference, task)
        for seed in setup.seeds:
            with one_core():
                theirs = stored.once(key(name, THEIRS, seed), their_run, task, steps, seed)
                stored.once(key(name, PUBLISHED, seed), published_run, task, steps, seed)
                for arm, share in SHARES.items():
                    seconds = max(0.1, share * theirs["seconds"])
                    stored.once(key(name, arm, seed), our_run, task, seed, seconds=seconds)
    return stored.runs


def key(task: str, arm: str, seed: int) -> str:
    return f"{task}, {arm}, seed {seed}"


def markdown(found: dict) -> str:
    def cell(task: str, arm: str) -> str:
        runs = [found[name] for seed in SEEDS if (name := key(task, arm, seed)) in found]
        if not runs:
            return "not run"
        error, seconds = (median(run[part] for run in runs) for part in ("error", "seconds"))
        return f"{error:.3g} in {seconds:.0f} s"

    arms = THEIRS, PUBLISHED, *SHARES
    rows = [[task, *(cell(task, arm) for arm in arms)] for task in NAMES]
    return markdown_table(["Task", *arms], rows)
