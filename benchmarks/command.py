"""`python -m benchmarks NAME`: the table of benchmarks, and the options that all of them take.

A benchmark is a module with `run(setup, args)`, which returns its figures. It may also have
`add_arguments(parser)` for options of its own, and `markdown(figures)` for `--table`.

Nothing here imports torch: `--help` stays quick, and the processes whose memory is measured start
from a small one.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from benchmarks.launching import start_ranks
from benchmarks.run_setup import RESULTS, MissingRequirementError, Setup


class Benchmark(NamedTuple):
    module: str
    summary: str
    ranks: int = 1


BENCHMARKS = {
    "scoreboard": Benchmark("scoreboard.command", "time to a target, against tuned baselines"),
    "budgets": Benchmark("budgets", "the defaults' quality as their budget grows"),
    "large-images": Benchmark("large_images", "the defaults against each grid, on new data"),
    "rules": Benchmark("rules", "each rule of the planner on and off, on new data"),
    "monai": Benchmark("peers.monai_race", "the defaults against MONAI's recipe (needs monai)"),
    "nnunet": Benchmark("peers.nnunet_race", "the defaults against nnU-Net, on the atrium"),
    "ablation": Benchmark("ablation.command", "one change at a time to a schedule of levels"),
    "efficiency": Benchmark("efficiency", "the cost of a step, against a stock PyTorch loop"),
    "larger-batches": Benchmark("larger_batches", "quality with larger batches on coarse levels"),
    "diffusion": Benchmark("diffusion", "the diffusion example's loss at equal time, by method"),
    "around": Benchmark("around_training", "starting, predicting and evaluating (needs monai)"),
    "large-samples": Benchmark("large_samples", "memory and start-up on huge data (needs Linux)"),
    "small-files": Benchmark("small_files", "reading many small files, against bare decoders"),
    "papers": Benchmark("papers", "time to a target, for each paper's method"),
    "information": Benchmark("information", "what the simulated boxes hold at each resolution"),
    "ranks": Benchmark("parallel.ranks", "model fusion on one rank and on two", 2),
    "exchange": Benchmark("parallel.exchange", "a step on two ranks, against torch's DDP", 2),
    "work-units": Benchmark("work_units", "the work that Full-Multiscale saves in restoration"),
    "mge-authors": Benchmark("peers.mge_race", "Full-Multiscale against its authors' code"),
    "mesh-free": Benchmark("mesh_free", "mesh-free, Fourier and ordinary layers on two grids"),
    "agreement": Benchmark("agreement", "how far coarse and fine gradients agree"),
    "layer-throughput": Benchmark("parallel.layer_throughput", "each way to use two cores", 2),
    "layer-accuracy": Benchmark("parallel.layer_accuracy", "layer-parallel at equal epochs", 2),
    "gpu": Benchmark("gpu", "both gains on generated data (needs a GPU, except with --tiny)"),
    "projection": Benchmark("projection", "a cost model of CosmoFlow on 16 to 64 GPUs"),
}
PROGRAM = "python -m benchmarks"


def main(words: list[str]) -> int:
    """Run the benchmark that the first word names, and return the exit status."""
    name = _overview().parse_args(words[:1]).name
    benchmark = BENCHMARKS[name]
    try:
        module = import_module(f"benchmarks.{benchmark.module}")
    except ModuleNotFoundError as error:
        print(f"{name} needs the package {error.name}, which is not installed.", file=sys.stderr)
        return 1
    args = _parser(name, module).parse_args(words[1:])
    if benchmark.ranks > 1 and "RANK" not in os.environ:
        return start_ranks(benchmark.ranks, "benchmarks", *words).returncode

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        setup = Setup.tiny_in(Path(scratch)) if args.tiny else Setup(args.data, args.results)
        try:
            figures = module.run(setup, args)
        except MissingRequirementError as error:
            print(f"{name} needs {error}.")
            return 1
    if benchmark.ranks == 1 or os.environ["RANK"] == "0":
        text = as_json(figures)
        print(module.markdown(figures) if args.table else text)
        if args.out is not None:
            args.out.write_text(text + "\n", encoding="utf-8")
    return 0


def as_json(figures: dict) -> str:
    """Return strict JSON, in which an infinite bound or a diverged run's score is null."""
    finite = json.loads(json.dumps(figures), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2, ensure_ascii=False)


def _overview() -> argparse.ArgumentParser:
    lines = (f"  {name:18}{benchmark.summary}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        PROGRAM,
        usage=f"{PROGRAM} NAME [options]",
        description="Run a benchmark and print its figures as JSON. NAME --help gives its options.",
        epilog="benchmarks:\n" + "\n".join(lines),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="one of those below")
    return parser


def _parser(name: str, module: ModuleType) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"{PROGRAM} {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=_absolute, help="the folder that holds the data sets")
    source.add_argument(
        "--tiny",
        action="store_true",
        help="check the benchmark in seconds, on generated data; it stores no runs",
    )
    parser.add_argument("--out", type=_output_file, help="also write the JSON to this file")
    parser.set_defaults(table=False, results=RESULTS)
    if hasattr(module, "markdown"):
        parser.add_argument("--table", action="store_true", help="print Markdown in place of JSON")
        parser.add_argument(
            "--results",
            type=_absolute,
            default=RESULTS,
            help="the folder of stored runs; by default the published ones",
        )
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    return parser


def _absolute(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _output_file(text: str) -> Path:
    path = _absolute(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path
