"""The ablation: one change at a time to a plain ladder of levels, all in the same time.

python benchmarks/scoreboard/ablation.py        print the table from the stored runs
python benchmarks/scoreboard/ablation.py DATA   also make the runs that are missing

The runs go by steps, so they may share the machine. `schedules.py` says how steps are priced.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from hooks import GrowingShift, skipping_loader
from runs import RESULTS
from schedules import Bench, Part, Stored, scheduler_by_time
from workloads import WORKLOADS

from coarsefine.methods.auto import FINE_SHARES
from coarsefine.methods.progressive import FACTORS, SHARES

STORED = Stored(RESULTS.with_name("ablation.csv"))
ROUNDS = 8
"""How often mixed sizes go through the ladder."""


@dataclass(frozen=True)
class Subject:
    batch_size: int
    ordinary_steps: int
    """The budget, in steps at full resolution with that batch."""
    seeds: tuple[int, ...]
    early_layers: int
    """Those that do about half of the work."""
    left_out: tuple[str, ...] = ()

    def ladder(self, shares=SHARES) -> list[Part]:
        return [Part(f, share, self.batch_size) for f, share in zip(FACTORS, shares, strict=True)]


SUBJECTS = {
    "imagenette": Subject(32, 1000, (0,), early_layers=3),
    "solar": Subject(32, 200, (0,), early_layers=4),
    "camvid": Subject(2, 300, (0,), early_layers=4, left_out=("Skipping learned samples",)),
}


def frozen(subject: Subject) -> list[Part]:
    *coarse, next_finest, finest = subject.ladder(FINE_SHARES)
    return [*coarse, *(p._replace(frozen=subject.early_layers) for p in (next_finest, finest))]


def larger_batches(subject: Subject) -> list[Part]:
    return [
        part._replace(batch_size=2 * part.batch_size, lr_factor=1.4) if part.factor >= 2 else part
        for part in subject.ladder()
    ]


def zoomed(subject: Subject) -> list[Part]:
    """Each level has its cells as a window of a finer grid."""
    roots = [math.sqrt(factor) for factor in FACTORS]
    return [p._replace(factor=r, window=r) for p, r in zip(subject.ladder(), roots, strict=True)]


def windows(subject: Subject) -> list[Part]:
    return [p._replace(factor=1, window=p.factor) for p in subject.ladder(FINE_SHARES)]


def mixed(subject: Subject) -> list[Part]:
    return subject.ladder() * ROUNDS


VARIANTS: dict[str, Callable[[Subject], list[Part]]] = {
    "Full resolution": lambda subject: [Part(1, 1, subject.batch_size)],
    "The ladder": Subject.ladder,
    "More time at the finer levels": lambda subject: subject.ladder(FINE_SHARES),
    "That, with early layers frozen at the end": frozen,
    "That, with windows in place of grids": windows,
    "Larger batch and rate on coarse levels": larger_batches,
    "Zoomed crops": zoomed,
    "Mixed sizes": mixed,
    "Weak augmentation first": Subject.ladder,
    "Skipping learned samples": Subject.ladder,
}


def run(bench: Bench, subject: Subject, variant: str, seed: int) -> dict[str, float]:
    timed = VARIANTS[variant](subject)
    parts = bench.in_steps(timed, subject.ordinary_steps)
    model, data, options = bench.assembled.model(seed), bench.assembled.data, {}
    options["scheduler"] = scheduler_by_time(timed, parts)
    if variant == "Weak augmentation first":
        steps = sum(part.share for part in parts)
        options["augment"] = GrowingShift(bench.assembled.recipe.augment, steps)
    if variant == "Skipping learned samples":
        data = replace(data, train=skipping_loader(model, *data.train, subject.batch_size))
    return bench.train(model, data, parts, seed=seed, **options).metrics


def make_runs(name: str, variants: list[str], data: Path) -> None:
    subject = SUBJECTS[name]
    bench = Bench(name, data, Part(1, 1, subject.batch_size))
    for variant in variants:
        for seed in subject.seeds:
            if variant not in subject.left_out and (name, variant, seed) not in STORED.rows():
                STORED.add(name, variant, seed, run(bench, subject, variant, seed))


def markdown() -> str:
    """Return the mean quality over the seeds, with the held-out loss in brackets."""
    rows = STORED.rows()

    def cell(name: str, variant: str) -> str:
        found = [rows.get((name, variant, seed)) for seed in SUBJECTS[name].seeds]
        if None in found:
            return ""
        quality, loss = (fmean(float(row[key]) for row in found) for key in ("quality", "loss"))
        return f"{quality:.3f} ({loss:.3f})"

    lines = [["", *(WORKLOADS[name].title for name in SUBJECTS)], ["---"] * (len(SUBJECTS) + 1)]
    lines += [[variant, *(cell(name, variant) for name in SUBJECTS)] for variant in VARIANTS]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", nargs="?", type=Path, help="the folder that holds the data sets")
parser.add_argument("--workloads", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="V")
args = parser.parse_args()

if args.data is not None:
    for workload in args.workloads:
        make_runs(workload, args.variants, args.data)
print(markdown())
