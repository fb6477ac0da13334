"""coarsefine's defaults against nnU-Net v2, on the atrium.

It prints the stored runs. With --data and --python it first makes those that are missing.

nnU-Net's own schedule would take months on one core. So its step is timed on two grids, and on the
coarser it trains for about ten minutes. coarsefine gets a tenth of that time.
"""

import json
import subprocess
from argparse import ArgumentParser, Namespace
from pathlib import Path

from benchmarks.internals import load_workload
from benchmarks.peers.defaults import dice_in, table
from benchmarks.records import StoredRuns
from benchmarks.run_setup import PACKAGE, SIMULATED, MissingRequirementError, Setup
from benchmarks.scoreboard.runs import one_core

TIMED_STEPS = {1: 1, 4: 4}
"""By the factor by which its cells are longer than the data's. The fastest step counts."""
FACTOR, STEPS, SHARE = 4, 150, 1 / 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--python", type=Path, help="that of an environment with nnunetv2")
    parser.add_argument(
        "--only", choices=["steps"], help="make only the runs that may share the machine"
    )


def run(setup: Setup, args: Namespace) -> dict:
    stored = StoredRuns(setup.results / "nnunet.json")
    if setup.data is None:
        return stored.runs
    if args.python is None:
        raise MissingRequirementError("--python of an environment with nnunetv2")
    data = setup.dataset("atrium")

    def nnunet(factor: int, steps: int, seed: int, *flags: str) -> dict[str, float]:
        program = args.python.absolute(), "-m", "benchmarks.peers.nnunet_run"
        options = f"--factor={factor}", f"--steps={steps}", f"--seed={seed}", *flags
        command = *program, data, setup.size(SIMULATED, tiny=setup.data) / "nnunet", *options
        printed = subprocess.check_output(command, cwd=PACKAGE.parent, text=True)
        return json.loads(printed.splitlines()[-1])

    for seed in setup.seeds:
        name = f"nnU-Net at 1/{FACTOR}, {STEPS} steps, seed {seed}"
        stored.once(name, nnunet, FACTOR, STEPS, seed, "--scored")
    if args.only is None:
        with one_core():
            step = {
                factor: stored.once(f"nnU-Net's step at 1/{factor}", nnunet, factor, steps, 0)
                for factor, steps in TIMED_STEPS.items()
            }
            workload, seconds = load_workload(data), SHARE * STEPS * step[FACTOR]["seconds"]
            for seed in setup.seeds:
                name = f"coarsefine in 1/{1 / SHARE:.0f} of the time, seed {seed}"
                stored.once(name, dice_in, workload, seconds, seed)
    return stored.runs


markdown = table
