"""Each workload's total gain, method gain and gain against an expert, from the stored runs.

With --data it first makes the runs that are missing. Stop it and start it again at any time.
Runs by steps may share the machine. Runs by seconds need it to themselves.

Fine-tuning needs huggingface_hub, and downloads its weights. timm is raced only with --timm.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks.run_setup import SEEDS, MissingRequirementError, Setup
from benchmarks.scoreboard import table
from benchmarks.scoreboard.race import Race
from benchmarks.scoreboard.runs import UNITS, Runs
from benchmarks.scoreboard.workloads import WORKLOADS, Workload

ARMS = ("adamw", "same-optimizer", "expert", "timm", "product")


def add_arguments(parser: ArgumentParser) -> None:
    add_race_arguments(parser, WORKLOADS)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument(
        "--retime",
        action="store_true",
        help="on another machine: first forget all runs by seconds; leave it out to continue",
    )
    parser.add_argument(
        "--timm", type=Path, help="a clone of timm, whose .venv has torchvision and coarsefine"
    )
    parser.add_argument("--plot", type=Path, help="write the manual's plot to this file")


def add_race_arguments(parser: ArgumentParser, workloads: Collection[str]) -> None:
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--seeds", nargs="*", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--only", choices=UNITS, help="make only runs with this kind of budget")


def run(setup: Setup, args: Namespace) -> dict:
    timm = args.timm and args.timm.resolve()
    if timm and not (timm / ".venv/bin/python").exists():
        raise MissingRequirementError(
            f"an environment with torchvision and coarsefine in {timm}/.venv"
        )
    if args.retime and setup.data is None:
        raise MissingRequirementError("--data to time its runs again")
    found = {}
    for name in args.workloads:
        workload = WORKLOADS[name]
        if args.retime:
            setup.dataset(workload.data)  # Forget nothing that cannot be made again.
            Runs(name, workload, setup).forget_times()
        found[name] = table.figures(raced(name, workload, args.arms, setup, args, timm))
    if args.plot:
        args.plot.write_bytes(table.plot(found))
    return found


def raced(
    name: str,
    workload: Workload,
    arms: Sequence[str],
    setup: Setup,
    args: Namespace,
    timm: Path | None = None,
) -> Race:
    """Make the missing runs if there is data, and return a race that only reads the stored ones."""
    if setup.data is not None:
        units = [args.only] if args.only else UNITS
        Race(Runs(name, workload, setup, units, timm)).make_runs(arms, args.seeds)
    return Race(Runs(name, workload, setup))


markdown = table.markdown
