"""Steps a second over those of one thread, for each way of using two cores. Prints JSON.

torchrun --nproc-per-node 2 benchmarks/layers/throughput.py CIFAR "{model: cifar-resnet}"

The arms take turns in short runs, since a shared machine's speed drifts.
"""

import json
import sys
import tempfile
from dataclasses import replace

import torch
import torch_loops
from bench import WORLD, publish, spread, train, workload

import coarsefine as cf
from coarsefine.config.budget import Budget
from coarsefine.runs.folder import RunFolder

ROUNDS, SECONDS, BATCH = 5, 4, 32
work = workload(*sys.argv[1:], mixed_precision=False)  # torch's loops are in float32.
val = tuple(part[:BATCH] for part in work.data.val)
work = replace(work, data=replace(work.data, val=val))
x = torch.tensor(val[0]).float().div(64).sub(2).contiguous(memory_format=torch.channels_last)
y = torch.tensor(val[1]).long()


def ours(method: object, seed: int, threads: int | None = None, out: object = None) -> float:
    [stage] = train(work, method, Budget("seconds", SECONDS), seed, threads, out=out)["stages"]
    return stage["seconds"] / stage["steps"]


def one_round(seed: int) -> dict:
    def model() -> torch.nn.Module:
        return work.model(seed).to(memory_format=torch.channels_last)

    def alone(threads: int) -> float:
        return WORLD.run_on_leader(lambda: ours(cf.Plain(), seed, threads))

    seconds = {"two threads": alone(2), "data-parallel": ours(cf.Plain(), seed)}
    seconds["one thread"] = alone(1)
    with tempfile.TemporaryDirectory() as scratch:
        seconds["streaming"] = ours(cf.LayerParallel(), seed, out=scratch)
        split = WORLD.run_on_leader(lambda: first_event(RunFolder(scratch))["plan"][0]["split"])
    seconds["streaming, delay 1"] = ours(cf.LayerParallel(delay=1), seed)
    steps = round(SECONDS / seconds["one thread"])
    seconds["torch DDP"] = torch_loops.ddp(model(), x, y, steps)
    for micro in (2, 4):
        seconds[f"torch 1F1B, {micro} micro-batches"] = torch_loops.one_f_one_b(
            model(), x, y, steps // 2, *split["cuts"], micro
        )
    return {"step_seconds": seconds, "split": split}


def first_event(folder: RunFolder) -> dict:
    return json.loads(folder.events.read_text().partition("\n")[0])


rounds = [one_round(seed) for seed in range(ROUNDS)]
times = [one["step_seconds"] for one in rounds]
speedups = {arm: spread([own["one thread"] / own[arm] for own in times]) for arm in times[0]}
projected = spread([one["split"]["projected"] for one in rounds])
publish({"options": sys.argv[2], "speedups": speedups, "projected": projected, "rounds": rounds})
