"""Layer-parallel stages on the progressive schedule, against one-thread plain. Prints JSON.

torchrun --nproc-per-node 2 benchmarks/layers/coarse_to_fine.py IMAGENETTE COMPARE_JSON

Each arm has the settings that won for plain or for progressive in that comparison, such as that of
imagenette-bfloat16.yaml.
"""

import json
import sys
from functools import partial
from pathlib import Path

from bench import publish, side_by_side, train, workload

import coarsefine as cf
from coarsefine.comparison.speedup import median, time_to_reach
from coarsefine.config.budget import Budget

SECONDS, LADDER, SEEDS = 30, (55, 100, 170), range(3)
tuned = json.loads(Path(sys.argv[2]).read_text())["arms"]
works = {
    arm: workload(sys.argv[1], json.dumps({key: tuned[arm][key] for key in ("lr", "batch_size")}))
    for arm in ("plain", "progressive")
}


def run(arm: str, seconds: float, seed: int) -> dict:
    method, threads = (
        (cf.Plain(), 1) if arm == "plain" else (cf.LayerParallel(progressive=True), None)
    )
    summary = train(works[arm], method, Budget("seconds", seconds), seed, threads)
    kept = {key: summary[key] for key in ("seconds", "steps", "stages")}
    return {"seed": seed, "accuracy": summary["metrics"]["accuracy"], **kept}


ours = [run("progressive", SECONDS, seed) for seed in SEEDS]
plain = side_by_side([partial(run, "plain", s, seed) for s in LADDER for seed in SEEDS])
ratios = [
    time_to_reach(
        [(p["seconds"], p["accuracy"]) for p in plain if p["seed"] == own["seed"]], own["accuracy"]
    ).over(own["seconds"])
    for own in ours
]
figures = {"speedup": median(ratios).figure(), "seeds": [ratio.figure() for ratio in ratios]}
publish(figures | {"layer-parallel": ours, "plain": plain})
