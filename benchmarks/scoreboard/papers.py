"""Each paper's method against full resolution, both under AdamW, by the scoreboard's rules.

python benchmarks/scoreboard/papers.py         print the table from the stored runs
python benchmarks/scoreboard/papers.py DATA    also make the runs that are missing

Runs by steps (--only steps) may share the machine. Runs by seconds need it to themselves.
"""

import argparse
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from race import SEEDS, Race
from runs import MissingRunError, Runs
from table import bounds_text, over_seeds, with_seeds
from workloads import BENCHMARKS, NETWORKS, WORKLOADS, Baseline, Setting, Workload, around

BASELINE = "adamw"


class Claim(NamedTuple):
    workload: Workload
    arms: dict[str, Baseline]


def under_adamw(
    method: str, tries: list[Setting], first_multiple: float = 1
) -> dict[str, Baseline]:
    return {method: Baseline(tries, first_multiple, method, "adamw")}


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
    model=f"{NETWORKS}:flattened",
)
DARCY = Workload(
    "Darcy flow, 128×128",
    "darcy.npz",
    "mse",
    target=0.0035,
    doublings=0,
    first_seconds=0,
    baselines={"adamw": Baseline(around([1e-2, 2e-2, 4e-2], {4: 1000, 2: 2000, 8: 500}), 2)},
    model=f"{BENCHMARKS / 'operators.py'}:Operator",
    simulation=(str(BENCHMARKS / "flows.py"), "128"),
)
NEURON_TRIES = {
    "": 1400,
    "shares: [1, 1, 2]": 1100,
    "fusions: 1": 1200,
    "fusions: 1, shares: [1, 1]": 1000,
    "fusions: 1, restriction: decimate": 1200,
    "fusions: 1, shares: [2, 1], batch_sizes: [32, 64]": 1400,
    "fusions: 1, shares: [3, 1], dense_share: 0.5": 1250,
}
"""The options of `mrmf`, and the steps that take about equally long with them."""
FLATTENED_TRIES = {
    "": 1400,
    "shares: [1, 2, 1]": 1240,
    "factors: [2, 1.333, 1], shares: [6, 3, 1]": 1180,
}
COARSE_ONLY = "factors: [2], shares: [1, 0]"
"""A control that never trains at full resolution, and is scored there."""
CLAIMS = {
    "cosmology": Claim(WORKLOADS["cosmology"], under_adamw("mrmf", [Setting(2e-3, 32, 700)])),
    "neuron": Claim(
        WORKLOADS["neuron"],
        under_adamw(
            "mrmf", [Setting(5e-4, 64, n, flags=flags) for flags, n in NEURON_TRIES.items()], 1.4
        ),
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
}


def race_of(name: str, data: Path | None, units: set[str]) -> Race:
    workload, arms = CLAIMS[name]
    baselines = {BASELINE: workload.baselines[BASELINE], **arms}
    return Race(Runs(name, replace(workload, baselines=baselines), data, units))


def markdown(names: list[str]) -> str:
    lines = ["| Workload | Method | Full resolution | The method | Gain |", "| --- " * 5 + "|"]
    notes = []
    for name in names:
        race, (workload, arms) = race_of(name, None, set()), CLAIMS[name]
        for arm in arms:
            with suppress(MissingRunError):
                times = (
                    over_seeds([race.seconds_to_target(one, seed) for seed in SEEDS])["median"]
                    for one in (BASELINE, arm)
                )
                gain = over_seeds([race.gain(BASELINE, seed, arm) for seed in SEEDS])
                cells = [f"{bounds_text(time, 0)} s" for time in times]
                lines.append(f"| {' | '.join([workload.title, arm, *cells, with_seeds(gain)])} |")
                notes.append(f"{name}, {arm}: {race.best_setting(arm)}")
    return "\n".join([*lines, "", *notes])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", nargs="?", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--workloads", nargs="+", choices=CLAIMS, default=list(CLAIMS))
    parser.add_argument("--seeds", nargs="*", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--only", choices=("steps", "seconds"), help="make only runs of this kind")
    args = parser.parse_args()
    if args.data is not None:
        for name in args.workloads:
            race = race_of(name, args.data, {args.only} if args.only else {"steps", "seconds"})
            race.make_runs(list(race.workload.baselines), args.seeds)
    print(markdown(args.workloads))
