"""Steps a second over those of one thread, for each way of using two cores.

The arms take turns in short runs, since a shared machine's speed drifts.
"""

import tempfile
from argparse import ArgumentParser, Namespace

import torch

import coarsefine as cf
from benchmarks.internals import Loaded, crashes_channels_last, with_data, world
from benchmarks.parallel import torch_loops
from benchmarks.parallel.training import add_workload_arguments, chosen_workload, events, train
from benchmarks.records import spread
from benchmarks.run_setup import MissingRequirementError, Setup

ROUNDS, SECONDS, BATCH = 5, 4, 32


def add_arguments(parser: ArgumentParser) -> None:
    add_workload_arguments(parser, "{model: cifar-resnet, model_options: {depth: 32}}")


def one_round(work: Loaded, budget: float, seed: int) -> dict:
    """Return the seconds of a step for each arm, and where the model was cut."""

    def ours(method: object, threads: int | None = None, out: str | None = None) -> float:
        [stage] = train(work, seed, threads, method=method, seconds=budget, out=out)["stages"]
        return stage["seconds"] / stage["steps"]

    def alone(threads: int) -> float:
        return world().run_on_leader(lambda: ours(cf.Plain(), threads))

    def model() -> torch.nn.Module:
        return work.model(seed).to(memory_format=torch.channels_last)

    seconds = {"two threads": alone(2), "data-parallel": ours(cf.Plain())}
    seconds["one thread"] = alone(1)
    with tempfile.TemporaryDirectory() as scratch:
        seconds["streaming"] = ours(cf.LayerParallel(), out=scratch)
        split = events(scratch)[0]["plan"][0]["split"]
    seconds["streaming, delay 1"] = ours(cf.LayerParallel(delay=1))

    x, y = (torch.tensor(part) for part in work.data.val)
    x, y = x.float().div(64).sub(2).contiguous(memory_format=torch.channels_last), y.long()
    steps = max(2, round(budget / seconds["one thread"]))
    seconds["torch DDP"] = torch_loops.ddp(model(), x, y, steps)
    for micro in (2, 4):
        seconds[f"torch 1F1B, {micro} micro-batches"] = torch_loops.one_f_one_b(
            model(), x, y, steps // 2, *split["cuts"], micro
        )
    return {"step_seconds": seconds, "split": split}


def run(setup: Setup, args: Namespace) -> dict:
    work = chosen_workload(setup, args, mixed_precision=False)  # torch's loops are in float32.
    if crashes_channels_last(work.model(0)):
        raise MissingRequirementError("a wider model: torch's loops would crash on this one")
    work = with_data(work, val=tuple(part[:BATCH] for part in work.data.val))
    count, budget = setup.size((ROUNDS, SECONDS), tiny=(1, 0.05))
    rounds = [one_round(work, budget, seed) for seed in range(count)]
    times = [one["step_seconds"] for one in rounds]
    speedups = {arm: spread([own["one thread"] / own[arm] for own in times]) for arm in times[0]}
    projected = spread([one["split"]["projected"] for one in rounds])
    return {"options": args.options, "speedups": speedups, "projected": projected, "rounds": rounds}
