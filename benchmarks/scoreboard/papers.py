"""Each paper's method against full resolution with the same optimizer, by the scoreboard's rules.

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
from workloads import WORKLOADS, Baseline, Setting, Workload


class Claim(NamedTuple):
    workload: Workload
    baseline: str
    """The arm of the workload that the method is compared with."""
    arms: dict[str, Baseline]


CLAIMS = {
    "cosmology": Claim(
        WORKLOADS["cosmology"],
        "adamw",
        {"mrmf": Baseline([Setting(2e-3, 32, 700)], method="mrmf", optimizer="adamw")},
    ),
}


def race_of(name: str, data: Path | None, units: set[str]) -> Race:
    workload, baseline, arms = CLAIMS[name]
    baselines = {baseline: workload.baselines[baseline], **arms}
    return Race(Runs(name, replace(workload, baselines=baselines), data, units))


def markdown(names: list[str]) -> str:
    lines = ["| Workload | Method | Full resolution | The method | Gain |", "| --- " * 5 + "|"]
    notes = []
    for name in names:
        race, (workload, baseline, arms) = race_of(name, None, set()), CLAIMS[name]
        for arm in arms:
            with suppress(MissingRunError):
                times = (
                    over_seeds([race.seconds_to_target(one, seed) for seed in SEEDS])["median"]
                    for one in (baseline, arm)
                )
                gain = over_seeds([race.gain(baseline, seed, arm) for seed in SEEDS])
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
