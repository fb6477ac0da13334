"""Accuracy, time and bytes sent at equal epochs, for layer-parallel training.

An arm is "serial", a control, or options of LayerParallel as YAML. The controls are "the first
stage frozen" and "serial on every rank", whose speed is what the cores give without any messages.
The arms take turns, and serial training has the machine to itself.
"""

import tempfile
from argparse import ArgumentParser, Namespace
from functools import partial

import torch
import yaml

import coarsefine as cf
from benchmarks.internals import Loaded, cpu_has_bfloat16, pipeline_summaries, split_model, world
from benchmarks.parallel.training import add_workload_arguments, chosen_workload, events, train
from benchmarks.records import spread
from benchmarks.run_setup import SEEDS, MissingRequirementError, Setup

SERIAL, FROZEN, SIDE_BY_SIDE = "serial", "the first stage frozen", "serial on every rank"
ARMS = (
    SERIAL,
    SIDE_BY_SIDE,
    "{}",
    "{downsample: 2}",
    "{coupling: penalty}",
    "{coupling: penalty, serial: 0.6, serial_first: 1, beta: 32}",
)


def add_arguments(parser: ArgumentParser) -> None:
    add_workload_arguments(parser, "{}")
    parser.add_argument("--epochs", type=float, default=10)
    parser.add_argument("--arms", nargs="+", default=ARMS)
    parser.add_argument(
        "--cut", help="the module with which the first stage ends; the frozen control needs it"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)


def figures(summary: dict, sent_bytes: int = 0) -> dict[str, float]:
    found = {"accuracy": summary["metrics"]["accuracy"], "seconds": summary["seconds"]}
    return found | {"sent_gb": sent_bytes / 1e9}


def one_run(work: Loaded, arm: str, cut: str | None, epochs: float, seed: int) -> dict[str, float]:
    trained = partial(train, work, seed, epochs=epochs)

    def alone() -> dict[str, float]:
        model = work.model(seed)
        if arm == FROZEN:
            first, _ = split_model(model, torch.tensor(work.data.train[0][:2]).float(), cut)
            first.requires_grad_(False)
        return figures(trained(method=cf.Plain(), threads=1, model=model))

    if arm in (SERIAL, FROZEN):
        return world().run_on_leader(alone)
    if arm == SIDE_BY_SIDE:
        # Every rank makes the whole serial run, so the slowest one's time is shared among them.
        slowest = max(world().all_gather(alone()), key=lambda run: run["seconds"])
        return slowest | {"seconds": slowest["seconds"] / world().size}
    with tempfile.TemporaryDirectory() as scratch:
        summary = trained(method=cf.LayerParallel(cuts=cut, **yaml.safe_load(arm)), out=scratch)
        phases = pipeline_summaries(events(scratch))
    return figures(summary, sum(part["sent_bytes"] for one in phases for part in one["parts"]))


def run(setup: Setup, args: Namespace) -> dict:
    if FROZEN in args.arms and args.cut is None:
        raise MissingRequirementError("--cut to freeze the first stage")
    work = chosen_workload(setup, args, mixed_precision=cpu_has_bfloat16())
    epochs, seeds = setup.size((args.epochs, args.seeds), tiny=(4, args.seeds[:1]))
    runs = {arm: [] for arm in args.arms}
    for seed in seeds:
        for arm, results in runs.items():
            results.append(one_run(work, arm, args.cut, epochs, seed))
            if args.arms[0] == SERIAL:
                results[-1]["speed"] = runs[SERIAL][-1]["seconds"] / results[-1]["seconds"]
            if world().is_leader:
                print(arm, seed, results[-1], flush=True)
    arms = {
        arm: {key: spread([one[key] for one in results]) for key in results[0]}
        for arm, results in runs.items()
    }
    return {"options": args.options, "epochs": epochs, "cut": args.cut, "arms": arms, "runs": runs}
