"""Step time and start-up time of this checkout against another, in turns. Prints JSON.

git worktree add ../other REVISION
python benchmarks/overhead.py ../other

Every measurement is a fresh process on one thread. The tiny model's step is nearly all overhead.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

ROUNDS = 7


def measure(started: float) -> dict[str, float]:
    import torch
    from torch import nn

    import coarsefine as cf

    def network(width: int) -> nn.Module:
        layers = []
        for before, after in ((3, width), (width, 2 * width)):
            layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, 2)
        return nn.Sequential(*layers, *head)

    def note_first_step(event: dict) -> None:
        if event["event"] == "stage":
            found.setdefault("first_step_seconds", time.time() - started)

    def step_ms(width: int, edge: int, batch_size: int, steps: int, method: object) -> float:
        data = torch.randn(256, 3, edge, edge), torch.arange(256) % 2
        tuning = cf.Tuning(threads=1, layout="channels-last", mixed_precision=False)
        how = {"batch_size": batch_size, "steps": steps, "method": method, "tuning": tuning}
        quiet = {"evaluations": 1, "progress": False, "callbacks": [note_first_step]}
        # A learning rate means AdamW in every revision.
        run = cf.fit(network(width), data, augment=cf.Augment(), lr=1e-3, **how, **quiet)
        return 1000 * sum(stage["seconds"] for stage in run.summary["stages"]) / steps

    found: dict[str, float] = {}
    found["small_cnn_ms"] = step_ms(32, 64, 32, 150, cf.Progressive([4, 2]))
    found["tiny_ms"] = step_ms(2, 16, 4, 2000, "plain")
    found["tiny_mge_ms"] = step_ms(2, 16, 4, 500, cf.MGE(2, allocation="published"))
    found["tiny_pipeline_ms"] = step_ms(2, 16, 4, 1000, "layer-parallel")
    return found


def one_round(checkout: Path) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": str(checkout / "src"), "PYTHONWARNINGS": "ignore"}
    command = [sys.executable, __file__, "--measure", str(time.time())]
    found = json.loads(subprocess.check_output(command, env=environment))
    for name, words in (("help_seconds", ["--help"]), ("train_help_seconds", ["train", "--help"])):
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "coarsefine", *words], env=environment)
        found[name] = time.perf_counter() - start
    return found


if sys.argv[1] == "--measure":
    print(json.dumps(measure(float(sys.argv[2]))))
else:
    checkouts = {"this": Path(__file__).parents[1], "other": Path(sys.argv[1])}
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in checkouts}
    for number in range(1 + ROUNDS):  # The first round only compiles the bytecode.
        for name in sorted(checkouts, reverse=number % 2 == 1):
            rounds[name].append(one_round(checkouts[name].resolve()))
    results = {}
    for figure in rounds["this"][0]:
        values = {name: [one[figure] for one in rounds[name][1:]] for name in checkouts}
        results[figure] = {
            name: {"median": median(own), "least": min(own), "most": max(own)}
            for name, own in values.items()
        }
    print(json.dumps(results, indent=2))
