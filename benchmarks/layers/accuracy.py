"""Accuracy, time and bytes sent at equal epochs, for layer-parallel training. Prints JSON.

torchrun --nproc-per-node 2 benchmarks/layers/accuracy.py CIFAR 10 "{}"

An arm is "serial", a control, or options of LayerParallel as YAML. The controls are "the first
stage frozen" and "serial on every rank", whose speed is what the cores give without any messages.
The arms take turns, and serial training has the machine to itself. Under plain `python` the stages
run in turn, which gives the accuracy alone.
"""

import argparse
import json
import sys
import tempfile
from functools import partial

import torch
import yaml
from bench import WORLD, publish, spread, train, workload

import coarsefine as cf
from coarsefine.config.budget import Budget
from coarsefine.data.batch import Batch
from coarsefine.report.layers import pipeline_summaries
from coarsefine.runs.folder import RunFolder
from coarsefine.runtime.devices import has_bfloat16
from coarsefine.surgery.cuts import Chain

SERIAL, FROZEN, SIDE_BY_SIDE = "serial", "the first stage frozen", "serial on every rank"
ARMS = (
    SERIAL,
    SIDE_BY_SIDE,
    "{}",
    "{downsample: 2}",
    "{coupling: penalty}",
    "{coupling: penalty, serial: 0.6, serial_first: 1, beta: 32}",
)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data")
parser.add_argument("epochs", type=float)
parser.add_argument("options", help="those of `coarsefine train`, as YAML")
parser.add_argument("--arms", nargs="+", default=ARMS)
parser.add_argument(
    "--cut", help="the module with which the first stage ends; the frozen control needs it"
)
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
args = parser.parse_args()
work = workload(args.data, args.options, mixed_precision=has_bfloat16(torch.device("cpu")))
budget = Budget("epochs", args.epochs)


def figures(summary: dict, sent_bytes: int = 0) -> dict[str, float]:
    found = {"accuracy": summary["metrics"]["accuracy"], "seconds": summary["seconds"]}
    return found | {"sent_gb": sent_bytes / 1e9}


def alone(arm: str, seed: int) -> dict[str, float]:
    model = work.model(seed)
    if arm == FROZEN:
        chain = Chain(model, Batch.of_inputs(torch.tensor(work.data.train[0][:2]).float()))
        chain.pieces([chain.find(args.cut)])[0].requires_grad_(False)
    return figures(train(work, cf.Plain(), budget, seed, threads=1, model=model))


def side_by_side(seed: int) -> dict[str, float]:
    """Every rank makes the whole serial run, so the slowest one's time is shared among them."""
    slowest = max(WORLD.all_gather(alone(SERIAL, seed)), key=lambda run: run["seconds"])
    return slowest | {"seconds": slowest["seconds"] / WORLD.size}


def in_stages(arm: str, seed: int) -> dict[str, float]:
    method = cf.LayerParallel(cuts=args.cut, **yaml.safe_load(arm))
    with tempfile.TemporaryDirectory() as scratch:
        summary = train(work, method, budget, seed, out=scratch)
        return figures(summary, WORLD.run_on_leader(partial(sent_bytes, RunFolder(scratch))))


def sent_bytes(folder: RunFolder) -> int:
    events = [json.loads(line) for line in folder.events.read_text().splitlines()]
    phases = pipeline_summaries(events)
    return sum(part["sent_bytes"] for phase in phases for part in phase["parts"])


runs = {arm: [] for arm in args.arms}
for seed in args.seeds:
    for arm, results in runs.items():
        if arm in (SERIAL, FROZEN):
            results.append(WORLD.run_on_leader(partial(alone, arm, seed)))
        elif arm == SIDE_BY_SIDE:
            results.append(side_by_side(seed))
        else:
            results.append(in_stages(arm, seed))
        if args.arms[0] == SERIAL:
            results[-1]["speed"] = runs[SERIAL][-1]["seconds"] / results[-1]["seconds"]
        if WORLD.is_leader:
            print(arm, seed, results[-1], file=sys.stderr, flush=True)
medians = {
    arm: {key: spread([run[key] for run in results]) for key in results[0]}
    for arm, results in runs.items()
}
publish(
    {"options": args.options, "epochs": args.epochs, "cut": args.cut, "arms": medians, "runs": runs}
)
