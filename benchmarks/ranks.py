"""One rank against two, each with one thread, on simulated boxes. Prints JSON.

coarsefine simulate cosmology --samples 2000 --out boxes.h5
python benchmarks/ranks.py boxes.h5
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ARMS = {
    "plain, one rank": ("plain", 1, 20),
    "plain, two ranks": ("plain", 2, 20),
    "mrmf, one rank": ("mrmf", 1, 300),
    "mrmf, two ranks in turn": ("{name: mrmf, concurrent: false}", 2, 300),
    "mrmf, two ranks at once": ("mrmf", 2, 300),
    "published, two ranks in turn": ("{name: mrmf, fusion: published, concurrent: false}", 2, 300),
    "published, two ranks at once": ("{name: mrmf, fusion: published}", 2, 300),
}


def train(method: str, workers: int, steps: int, seed: int) -> dict[str, float]:
    """Throughput counts everything on the clock but the probe, which a short run would inflate."""
    with tempfile.TemporaryDirectory() as out:
        options = {"method": method, "workers": workers, "steps": steps, "seed": seed, "out": out}
        options |= {"model": "cosmoflow", "batch-size": 16, "threads": 1, "evaluations": 1}
        options |= {"layout": "channels-last", "val-fraction": 0.01, "optimizer": "adamw"}
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = sys.executable, "-m", "coarsefine", "train", sys.argv[1], *flags
        subprocess.run(command, check=True, capture_output=True)
        summary = json.loads(Path(out, "summary.json").read_text())
    phases = summary["phases"]
    seconds = summary["seconds"] - phases["probing"]
    return {"samples_a_second": 16 * steps / seconds, "seconds": seconds, **phases}


runs: dict[str, list[dict[str, float]]] = {name: [] for name in ARMS}
for seed in range(3):
    for name, arm in ARMS.items():
        runs[name].append(train(*arm, seed))
medians = {name: median(run["samples_a_second"] for run in runs[name]) for name in ARMS}
print(json.dumps({"samples_a_second": medians, "runs": runs}, indent=2))
