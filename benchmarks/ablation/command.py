"""One change at a time to a schedule of grids or windows, with the same time for each.

The figures come from the stored runs. With --data it first makes those that are missing.
The runs go by steps, whose prices are stored too, so they may share the machine.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean

from benchmarks.ablation.hooks import GrowingShift, skipping_loader
from benchmarks.ablation.schedules import Bench, scheduler_by_time
from benchmarks.ablation.variants import SKIPPING, SUBJECTS, WEAK_FIRST, Subject
from benchmarks.internals import with_data
from benchmarks.records import append_row, markdown_table, read_rows
from benchmarks.run_setup import Setup
from benchmarks.scoreboard.workloads import TINY_BATCH, TINY_STEPS, WORKLOADS


def add_arguments(parser: ArgumentParser) -> None:
    variants = list(dict.fromkeys(name for one in SUBJECTS.values() for name in one.variants))
    parser.add_argument("--workloads", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--variants", nargs="+", choices=variants, default=variants, metavar="NAME")


def run(setup: Setup, args: Namespace) -> dict:
    path, found = setup.results / "ablation.csv", {}
    for name in args.workloads:
        subject = shrunk(SUBJECTS[name]) if setup.tiny else SUBJECTS[name]
        variants = [variant for variant in subject.variants if variant in args.variants]
        if setup.data is not None and variants:
            make_runs(name, subject, variants, setup, path)
        runs = {variant: stored(path, name, variant) for variant in variants}
        found[name] = {"metric": WORKLOADS[name].metric, "variants": runs}
    return found


def shrunk(subject: Subject) -> Subject:
    variants = {
        name: [part._replace(batch_size=min(part.batch_size, TINY_BATCH)) for part in parts[:12]]
        for name, parts in subject.variants.items()
    }
    ordinary = subject.ordinary._replace(batch_size=min(subject.ordinary.batch_size, TINY_BATCH))
    return Subject(ordinary, 2 * TINY_STEPS, subject.seeds[:1], variants)


def stored(path: Path, name: str, variant: str) -> list[dict]:
    return [
        {"seed": int(row["seed"]), "quality": float(row["quality"]), "loss": float(row["loss"])}
        for row in read_rows(path)
        if (row["workload"], row["variant"]) == (name, variant)
    ]


def make_runs(name: str, subject: Subject, variants: list[str], setup: Setup, path: Path) -> None:
    bench = Bench(name, setup, subject.ordinary)
    for seed in subject.seeds:
        for variant in variants:
            if seed not in [row["seed"] for row in stored(path, name, variant)]:
                metrics = train(bench, subject, variant, seed)
                row = {"workload": name, "variant": variant, "seed": seed}
                row["quality"] = round(metrics[WORKLOADS[name].metric], 4)
                row["loss"] = round(metrics["loss"], 4)
                append_row(path, row)
                print(row, flush=True)


def train(bench: Bench, subject: Subject, variant: str, seed: int) -> dict[str, float]:
    timed, work = subject.variants[variant], bench.loaded
    parts = bench.in_steps(timed, subject.ordinary_steps)
    model, options = work.model(seed), {"scheduler": scheduler_by_time(timed, parts)}
    if variant == WEAK_FIRST:
        options["augment"] = GrowingShift(work.recipe.augment, sum(part.share for part in parts))
    if variant == SKIPPING:
        loader = skipping_loader(model, *work.data.train, subject.ordinary.batch_size)
        work = with_data(work, train=loader)
    return bench.train(work, seed, model, parts, **options).metrics


def markdown(found: dict) -> str:
    """Return a table for each workload, of the means over the seeds."""
    tables = []
    for name, subject in found.items():
        rows = [
            [variant, *(f"{fmean(run[key] for run in runs):.3f}" for key in ("quality", "loss"))]
            for variant, runs in subject["variants"].items()
            if runs
        ]
        header = WORKLOADS[name].title, subject["metric"], "held-out loss"
        tables.append(markdown_table(header, rows))
    return "\n\n".join(tables)
