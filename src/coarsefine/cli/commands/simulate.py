"""`coarsefine simulate`."""

import sys
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from coarsefine.cli.options import SimulateOptions
from coarsefine.config.tuning import Tuning
from coarsefine.errors import CoarsefineError, check_choice, check_integer, check_positive
from coarsefine.io.arrays.hdf5_files import SUFFIXES
from coarsefine.runtime.process import process_tuned
from coarsefine.simulate import cosmology, neuron, writing

BOXES, EDGE, CELL = 1000, 32, 16.0
TRACES, NOISE = 10_000, 0.5
LARGEST_EDGE = 256
LOWEST_RATE, HIGHEST_RATE = 1000, 100_000


def run(kind: Path, options: SimulateOptions) -> None:
    check_choice("What to simulate", str(kind), ("cosmology", "neuron"))
    boxes = str(kind) == "cosmology"
    out = Path(options.out).expanduser()
    for name in ("noise", "sampling_rate") if boxes else ("edge", "box"):
        if getattr(options, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise CoarsefineError(f"{flag} is not an option of {kind}. Leave it out.")
    count = (BOXES if boxes else TRACES) if options.samples is None else options.samples
    check_integer("samples", count, 1 if boxes else 3)
    check_integer("seed", options.seed, 0)
    if options.seed >= 2**32:
        raise CoarsefineError(f"seed must be below 2³²; got {options.seed}.")
    if out.suffix.lower() not in SUFFIXES or out.is_dir():
        raise CoarsefineError(f"--out must be a file that ends in .h5; got {out}.")
    if out.exists() and not options.overwrite:
        raise CoarsefineError(f"{out} exists. Choose another --out, or add --overwrite.")

    settings = {"seed": options.seed}
    settings |= _cosmology_settings(options) if boxes else _neuron_settings(options)
    samples = (cosmology if boxes else neuron).samples(count, **settings)
    console = Console(stderr=True)
    print(f"Simulating {count:,} {'boxes' if boxes else 'cells'}", file=sys.stderr, flush=True)
    shown = track(
        samples, "", count, console=console, transient=True, disable=not console.is_terminal
    )
    write = writing.write_boxes if boxes else writing.write_traces
    with process_tuned(Tuning(), cuda=False):
        write(out, iter(shown), count, settings)
    print(f"Wrote {count:,} samples to {out} ({out.stat().st_size / 1e6:,.0f} MB)")


def _cosmology_settings(options: SimulateOptions) -> dict[str, Any]:
    edge = EDGE if options.edge is None else options.edge
    check_integer("edge", edge, 4)
    if edge > LARGEST_EDGE:
        raise CoarsefineError(f"edge may be up to {LARGEST_EDGE}, which takes 20 GB; got {edge}.")
    box = CELL * edge if options.box is None else options.box
    if not 0.1 <= box / edge <= 1000:
        raise CoarsefineError(f"box must give cells of 0.1 to 1000 Mpc/h; got {box} over {edge}.")
    return {"edge": edge, "box": box}


def _neuron_settings(options: SimulateOptions) -> dict[str, Any]:
    noise = NOISE if options.noise is None else options.noise
    if noise != 0:
        check_positive("noise", noise)
    rate = neuron.SAMPLING_RATE if options.sampling_rate is None else options.sampling_rate
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        raise CoarsefineError(
            f"sampling_rate must be from {LOWEST_RATE:,} to {HIGHEST_RATE:,} Hz; got {rate:g}. "
            "For 8 kHz, give 8000."
        )
    return {"noise": noise, "sampling_rate": rate}
