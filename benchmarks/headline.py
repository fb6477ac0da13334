"""The README's plot: each workload's speed-up over plain, from the stored results.

python benchmarks/headline.py docs/headline.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from coarsefine.report.plots import COLOURS, GREY, png, styled

ROWS = [
    ("Imagenette", "imagenette", "auto"),
    ("Imagenette, bfloat16 machine", "imagenette-bfloat16", "auto"),
    ("Imagenette, flattened head", "imagenette-fusion", "mrmf"),
    ("CamVid", "camvid", "progressive"),
    ("Cosmology", "auto-cosmology", "auto"),
    ("Denoising", "denoise", "windows"),
    ("Inpainting", "inpaint", "windows"),
    ("Super-resolution", "super-resolve", "windows"),
    ("Deblurring", "deblur", "windows"),
    ("Neuron traces", "auto-neuron", "auto"),
    ("Neuron traces", "neuron", "mrmf"),
    ("Finest frequencies", "auto-stripes", "auto"),
]

with styled():
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for title, config, method in reversed(ROWS):
        data = json.loads((Path(__file__).parent / "results" / f"{config}.json").read_text())
        [entry] = [e for e in data["speedups"] if (e["method"], e["over"]) == (method, "plain")]
        label, seeds = f"{title}: {method}", [seed["speedup"] for seed in entry["seeds"]]
        axes.barh(label, entry["speedup"], color=COLOURS[method != "auto"], alpha=0.6)
        axes.plot(seeds, [label] * len(seeds), ".", color="black")
        bound = "" if entry["kind"] == "measured" else f"{entry['kind']} "
        text = f"{bound}{entry['speedup']:.1f}×"
        axes.annotate(
            text, (max(1, *seeds), label), (6, 0), textcoords="offset points", va="center"
        )
    axes.axvline(1, color=GREY, linestyle=":")
    axes.set(xlim=(0, 5.3), xlabel="speed-up over tuned plain training; a dot for each seed")
    Path(sys.argv[1]).write_bytes(png(figure))
