"""The ablation for the workloads that train on windows: other schedules in the same time.

python benchmarks/scoreboard/window_ablation.py        print the tables from the stored runs
python benchmarks/scoreboard/window_ablation.py DATA   also make the runs that are missing

The runs go by steps, so they may share the machine. `schedules.py` says how steps are priced.
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from runs import RESULTS
from schedules import Bench, Part, Stored, scheduler_by_time
from workloads import WORKLOADS

STORED = Stored(RESULTS.with_name("window-ablation.csv"))


class Subject(NamedTuple):
    ordinary: Part
    ordinary_steps: int
    """The budget, in ordinary steps."""
    seeds: tuple[int, ...]
    variants: dict[str, list[Part]]


def stage(shorter: float, share: float, batch_size: int, **changes) -> Part:
    return Part(1, share, batch_size, window=shorter, **changes)


GROWING = [stage(4, 0.4, 64), stage(2, 0.3, 32), stage(1, 0.3, 32)]
SUBJECTS = {
    "ecg": Subject(
        stage(1, 1, 32),
        150,
        (10, 11, 12),
        {
            "Whole signals": [stage(1, 1, 32)],
            "A quarter, a half, then whole": GROWING,
            "Starting at an eighth": [stage(8, 0.3, 64), stage(4, 0.4, 64), stage(1, 0.3, 32)],
            "More time on windows": [stage(4, 0.6, 64), stage(2, 0.3, 32), stage(1, 0.1, 32)],
            "Twice the batch": [p._replace(batch_size=2 * p.batch_size) for p in GROWING],
            "Half the batch": [p._replace(batch_size=p.batch_size // 2) for p in GROWING],
            "Half the learning rate": [p._replace(lr_factor=0.5) for p in GROWING],
            "Early layers frozen at the end": [
                GROWING[0],
                *(p._replace(frozen=5) for p in GROWING[1:]),
            ],
        },
    ),
    "denoise": Subject(
        stage(4, 1, 8),
        1100,
        (10, 11, 12),
        {
            "8 windows of 32 px (`auto`)": [stage(4, 1, 8)],
            "Windows that grow from 16 px": [
                stage(8, 0.5, 8),
                stage(16 / 3, 0.3, 8),
                stage(4, 0.2, 8),
            ],
            "16 windows of 20 px": [stage(6.4, 1, 16)],
            "A batch that grows from 4 to 16": [
                stage(4, 0.3, 4),
                stage(4, 0.4, 8),
                stage(4, 0.3, 16),
            ],
            "Many small windows first": [stage(8, 0.5, 24), stage(4, 0.5, 8)],
        },
    ),
}


def make_runs(name: str, data: Path) -> None:
    subject = SUBJECTS[name]
    bench = Bench(name, data, subject.ordinary)
    for seed in subject.seeds:
        for variant, timed in subject.variants.items():
            if (name, variant, seed) not in STORED.rows():
                parts = bench.in_steps(timed, subject.ordinary_steps)
                model, scheduler = bench.assembled.model(seed), scheduler_by_time(timed, parts)
                run = bench.train(
                    model, bench.assembled.data, parts, seed=seed, scheduler=scheduler
                )
                STORED.add(name, variant, seed, run.metrics)


def markdown(name: str) -> str:
    """Return each variant's mean quality, with each seed's in brackets."""
    subject, rows = SUBJECTS[name], STORED.rows()
    lines = [f"| {WORKLOADS[name].title} | {WORKLOADS[name].metric} |", "| --- | --- |"]
    for variant in subject.variants:
        keys = [(name, variant, seed) for seed in subject.seeds]
        if found := [float(rows[key]["quality"]) for key in keys if key in rows]:
            each = ", ".join(f"{quality:.4g}" for quality in found)
            lines.append(f"| {variant} | {fmean(found):.4g} ({each}) |")
    return "\n".join(lines)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", nargs="?", type=Path, help="the folder that holds the data sets")
parser.add_argument("--workloads", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
args = parser.parse_args()

for workload in args.workloads:
    if args.data is not None:
        make_runs(workload, args.data)
    print(markdown(workload), end="\n\n")
