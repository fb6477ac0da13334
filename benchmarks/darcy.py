"""`auto` against `plain` on Darcy flow, in equal time and both on their defaults."""

from argparse import ArgumentParser, Namespace

import torch

import coarsefine as cf
from benchmarks.flows import flows, relative_error
from benchmarks.internals import UNet
from benchmarks.run_setup import Setup


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=20, help="the budget of each run")


def run(setup: Setup, args: Namespace) -> dict:
    torch.set_num_threads(1)
    edge, seconds = setup.size((64, args.seconds), tiny=(16, 0.1))
    train, val = flows(edge, setup.tiny)
    found = {"plain": [], "auto": []}
    for seed in setup.seeds:
        for method, errors in found.items():
            torch.manual_seed(seed)
            model = UNet(dims=2, in_channels=1, outputs=1, widths=[16, 32, 64, 128], scale=[1, 1])
            options = {"method": method, "seconds": seconds, "seed": seed, "evaluations": 1}
            metrics = cf.fit(model, train, val, **options).metrics
            errors.append(relative_error(metrics["mse"], val[1]))
    return {"seconds": seconds, "relative_error": found}
