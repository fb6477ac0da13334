"""coarsefine's side of a race in segmentation, and the table of both sides."""

import coarsefine as cf
from benchmarks.internals import Loaded, train
from benchmarks.records import markdown_table


def dice_in(workload: Loaded, seconds: float, seed: int) -> dict[str, float]:
    run = train(workload, seed, seconds=seconds, tuning=cf.Tuning(threads=1))
    return {"dice": round(run.metrics["dice"], 4), "seconds": round(run.seconds, 1)}


def table(found: dict) -> str:
    rows = [
        [name, str(run.get("dice", "")), str(run.get("seconds", ""))] for name, run in found.items()
    ]
    return markdown_table(["Run", "Dice", "Seconds"], rows)
