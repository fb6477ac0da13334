"""The scoreboard: each workload's total gain and method gain. Stop it and start it at any time.

python benchmarks/scoreboard                 print the table from the stored runs
python benchmarks/scoreboard DATA            also make the runs that are missing
python benchmarks/scoreboard DATA --retime   on another machine: keep the steps, and time again

timm is raced if --timm names a clone of it, whose .venv has torchvision and coarsefine.
Runs by steps (--only steps) may share the machine. Runs by seconds need it to themselves.
"""

import argparse
import json
from pathlib import Path

from race import SEEDS, Race
from runs import Runs
from table import figures, markdown, plot
from workloads import WORKLOADS

ARMS = ("adamw", "same-optimizer", "timm", "product")

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", nargs="?", type=Path, help="the folder that holds the data sets")
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
parser.add_argument("--seeds", nargs="*", type=int, choices=SEEDS, default=SEEDS)
parser.add_argument("--only", choices=("steps", "seconds"), help="make only runs of this kind")
parser.add_argument(
    "--retime",
    action="store_true",
    help="first forget all runs by seconds; leave it out to continue",
)
parser.add_argument("--timm", type=Path, help="a clone of timm's repository")
parser.add_argument("--json", action="store_true", help="print every figure, as JSON")
parser.add_argument("--plot", type=Path, help="write the README's plot to this file")
args = parser.parse_args()

found = {}
for name in args.workloads:
    if args.data is not None:
        units = {args.only} if args.only else {"steps", "seconds"}
        runs = Runs(name, WORKLOADS[name], args.data, units, args.timm)
        if args.retime:
            runs.forget_times()
        Race(runs).make_runs(args.arms, args.seeds)
    found[name] = figures(Race(Runs(name, WORKLOADS[name], None, set())))
print(json.dumps(found, indent=2) if args.json else markdown(found))
if args.plot:
    args.plot.write_bytes(plot(found))
