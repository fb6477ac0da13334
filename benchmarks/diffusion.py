"""The diffusion example's held-out loss after the same time, under each method."""

from argparse import Namespace

import torch

import coarsefine as cf
from benchmarks.internals import python_workload, train
from benchmarks.run_setup import Setup
from examples import diffusion

SECONDS, METHODS = 30, ("auto", "plain", "progressive")


def run(setup: Setup, args: Namespace) -> dict:
    torch.manual_seed(0)
    splits = map(diffusion.discs, setup.size((1024, 256), tiny=(8, 4)))
    work = python_workload(diffusion.Denoiser, *splits, step=diffusion.step)
    options = {"seconds": setup.size(SECONDS, tiny=0.1), "tuning": cf.Tuning(threads=1)}
    found = {method: [] for method in METHODS}
    for seed in setup.seeds:
        for method, runs in found.items():
            done = train(work, seed, method=method, **options)
            runs.append({"loss": round(done.metrics["loss"], 5), "steps": done.steps})
    return found
