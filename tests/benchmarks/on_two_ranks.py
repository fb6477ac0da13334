"""Runs the benchmarks of two ranks in one job, and writes their JSON to the folder given."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from benchmarks.command import main

SMALL = "--options={model: cifar-resnet, model_options: {depth: 8, width: 8}}"
ARMS = "serial", "the first stage frozen", "serial on every rank", "{}", "{coupling: penalty}"
OPTIONS = {
    "ranks": [],
    "exchange": [],
    "layer-throughput": [SMALL],
    "layer-accuracy": [SMALL, "--cut=groups.0", "--arms", *ARMS],
}
for name, options in OPTIONS.items():
    assert main([name, "--tiny", f"--out={sys.argv[1]}/{name}.json", *options]) == 0
