"""`auto` against `plain` on Darcy flow, in equal time and both on their defaults. Prints JSON.

python benchmarks/darcy.py [SECONDS] [SEEDS]
"""

import json
import sys

import torch
from flows import flows, relative_error

import coarsefine as cf
from coarsefine.models.unet import UNet

EDGE = 64

seconds, seeds = (float(x) for x in [*sys.argv[1:], *("30", "3")[len(sys.argv) - 1 :]])
torch.set_num_threads(1)
train, val = flows(EDGE)
found = {"plain": [], "auto": []}
for seed in range(int(seeds)):
    for method, errors in found.items():
        torch.manual_seed(seed)
        model = UNet(dims=2, in_channels=1, outputs=1, widths=[16, 32, 64, 128], scale=[1, 1])
        run = cf.fit(model, train, val, method=method, seconds=seconds, seed=seed, evaluations=1)
        errors.append(relative_error(run.metrics["mse"], val[1]))
print(json.dumps({"seconds": seconds, "relative_error": found}, indent=2))
