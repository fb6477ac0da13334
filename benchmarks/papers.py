"""Each paper's method against full resolution, both under AdamW, by the scoreboard's rules.

The figures come from the stored runs. With --data it first makes those that are missing.
Runs by steps may share the machine. Runs by seconds need it to themselves.
"""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from benchmarks.records import MissingRunError, markdown_table
from benchmarks.run_setup import Setup
from benchmarks.scoreboard.command import add_race_arguments, raced
from benchmarks.scoreboard.race import Race
from benchmarks.scoreboard.table import bounds_text, over_seeds, with_seeds
from benchmarks.scoreboard.workloads import WORKLOADS, Baseline, Setting, Workload, around

BASELINE = "adamw"


class Claim(NamedTuple):
    workload: Workload
    arms: dict[str, Baseline]


def under_adamw(
    method: str, tries: list[Setting], first_multiple: float = 1
) -> dict[str, Baseline]:
    return {method: Baseline(tries, first_multiple, method, "adamw")}


def on_two_ranks(tries: list[Setting], first_multiple: float, last_multiple: float) -> Baseline:
    return Baseline(
        tries, first_multiple, "layer-parallel", "adamw", last_multiple=last_multiple, ranks=2
    )


FLATTENED = Workload(
    "Imagenette, with a flattened head",
    "imagenette128",
    "accuracy",
    target=0.83,
    doublings=3,
    first_seconds=0,
    baselines={
        "adamw": Baseline(around([1e-3, 2e-3, 4e-3], {64: 600, 32: 1100, 128: 310, 256: 160}), 7)
    },
    options={"model": "benchmarks.networks:flattened"},
)
DARCY = Workload(
    "Darcy flow, 128×128",
    "darcy.npz",
    "mse",
    target=0.0035,
    doublings=0,
    first_seconds=0,
    baselines={"adamw": Baseline(around([1e-2, 2e-2, 4e-2], {4: 1000, 2: 2000, 8: 500}), 2)},
    options={"model": "benchmarks.operators:Operator", "loss": "mse"},
)
MANY_CELLS = Workload(
    "Simulated neuron traces, 100,000 cells",
    "traces100k.h5",
    "mse",
    target=0.0046,
    doublings=1,
    first_seconds=0,
    baselines={
        "adamw": Baseline(
            [
                *around([5e-4, 1e-3, 2e-3], {128: 1560, 256: 790, 64: 3050, 512: 395}),
                Setting(5e-4, 256, 790),
                Setting(1e-3, 1024, 198),
            ],
            1.6,
        )
    },
    options={"model": "neuron-inverter", "loss": "mse"},
)
DEEP = Workload(
    "ResNet-110 on 1,000 digits",
    "mnist_subset.npz",
    "accuracy",
    target=0.93,
    doublings=2,
    first_seconds=0,
    baselines={"adamw": Baseline(around([3e-3, 9e-3, 2.7e-2], {8: 330, 16: 210, 4: 440}), 1.5)},
    options={"model": "cifar-resnet", "model_options": {"depth": 110, "width": 8}},
    tiny_options={"model_options": {"depth": 38, "width": 2}},
    samples=1000,
    timing_steps=250,
)
MOSTLY_HALVED = "shares: [3, 14, 3]"
"""70% of the steps at half resolution. On volumes that is about the default."""
NEURON_TRIES = {
    MOSTLY_HALVED: 1400,
    "shares: [1, 1, 2]": 1100,
    "shares: [17, 3]": 1200,
    "fusions: 1, shares: [1, 1]": 1000,
    "shares: [17, 3], restriction: decimate": 1200,
    "fusions: 1, shares: [2, 1], batch_sizes: [32, 64]": 1400,
    "fusions: 1, shares: [3, 1], dense_share: 0.5": 1250,
}
"""The options of `mrmf`, and the steps that take about equally long with them."""
MANY_CELLS_TRIES = {
    "restriction: decimate": 1130,
    "shares: [1, 1, 1]": 1320,
    "factors: [4], shares: [1, 1]": 1230,
}
FLATTENED_TRIES = {
    MOSTLY_HALVED: 1400,
    "shares: [1, 2, 1]": 1240,
    "factors: [2, 1.333, 1], shares: [6, 3, 1]": 1180,
}
STREAMING, PENALTY, LAGRANGIAN = (
    f"coupling: {name}, cuts: [groups.1.5]"
    for name in ("streaming", "penalty", "augmented-lagrangian")
)
"""With this cut the two stages of ResNet-110 take equally long."""
STREAMING_TRIES = [
    *around([3e-3, 9e-3], {8: 330, 16: 210}, flags=STREAMING),
    Setting(9e-3, 8, 330, flags=f"{STREAMING}, delay: 1"),
]
STORED_TRIES = {
    PENALTY: 440,
    f"{PENALTY}, serial: 0.6, serial_first: 1, beta: 32": 400,
    f"{PENALTY}, serial_first: 1, beta: 32": 440,
    f"{PENALTY}, serial_first: 0": 440,
    LAGRANGIAN: 440,
}
COARSE_ONLY = "factors: [2], shares: [1, 0]"
"""A control that never trains at full resolution, and is scored there."""
CLAIMS = {
    "cosmology": Claim(
        WORKLOADS["cosmology"], under_adamw("mrmf", [Setting(2e-3, 32, 700, flags=MOSTLY_HALVED)])
    ),
    "neuron": Claim(
        WORKLOADS["neuron"],
        under_adamw(
            "mrmf", [Setting(5e-4, 64, n, flags=flags) for flags, n in NEURON_TRIES.items()], 1.4
        ),
    ),
    "neuron100k": Claim(
        MANY_CELLS,
        under_adamw(
            "mrmf",
            [
                *(Setting(1e-3, 256, n, flags=flags) for flags, n in MANY_CELLS_TRIES.items()),
                Setting(1e-3, 512, 565, flags="restriction: decimate"),
            ],
            1.8,
        )
        | {"defaults": Baseline([Setting(1e-3, 256, 1130)], 1.8, "mrmf", "adamw")},
    ),
    "flattened": Claim(
        FLATTENED,
        under_adamw(
            "mrmf",
            [Setting(2e-3, 128, n, flags=flags) for flags, n in FLATTENED_TRIES.items()],
            1.6,
        ),
    ),
    "darcy": Claim(
        DARCY,
        under_adamw(
            "mge",
            [Setting(2e-2, 1, 1000, flags="allocation: published"), Setting(2e-2, 1, 1500)],
            1.5,
        )
        | under_adamw("progressive", [Setting(2e-2, 4, 2000, flags=COARSE_ONLY)]),
    ),
    "resnet110": Claim(
        DEEP,
        {
            "streaming": on_two_ranks(STREAMING_TRIES, 2.25, 8),
            "stored": on_two_ranks(
                [Setting(9e-3, 8, n, flags=flags) for flags, n in STORED_TRIES.items()], 2, 3
            ),
        },
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    add_race_arguments(parser, CLAIMS)


def run(setup: Setup, args: Namespace) -> dict:
    found = {}
    for name in args.workloads:
        workload, arms = CLAIMS[name]
        baselines = {BASELINE: workload.baselines[BASELINE], **arms}
        race = raced(name, replace(workload, baselines=baselines), list(baselines), setup, args)
        found[name] = {"title": workload.title, "arms": {a: figures(race, a) for a in baselines}}
    return found


def figures(race: Race, arm: str) -> dict:
    """Return as much of an arm's setting, steps, time and gain as the stored runs give."""
    found = {}
    with suppress(MissingRunError):
        found["setting"] = race.best_setting(arm)._asdict()
        found["steps"] = over_seeds([race.steps_to_target(arm, seed) for seed in race.seeds])
        found["seconds"] = over_seeds([race.seconds_to_target(arm, seed) for seed in race.seeds])
        if arm != BASELINE:
            found["gain"] = over_seeds([race.gain(BASELINE, seed, arm) for seed in race.seeds])
    return found


def markdown(found: dict) -> str:
    rows = []
    for claim in found.values():
        for name, arm in claim["arms"].items():
            if "gain" in arm:
                times = (one["seconds"]["median"] for one in (claim["arms"][BASELINE], arm))
                cells = [f"{bounds_text(time, 0)} s" for time in times]
                rows.append([claim["title"], name, *cells, with_seeds(arm["gain"])])
    return markdown_table(["Workload", "Method", "Full resolution", "The method", "Gain"], rows)
