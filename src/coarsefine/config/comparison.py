"""The options that `compare` has beside the `Recipe` that its arms share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coarsefine.config import checks
from coarsefine.config.options import Options, option
from coarsefine.errors import check_positive

DEFAULT_WIDENING = 4


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    """The comparison.

    Args:
        methods: The methods to measure, by name. In Python also objects, or a dict of them by
            label. coarse-only is a control, scored on coarse data.
        seconds: Each method's budget.
        seeds: The number of seeds. In Python also a list of them.
        tries: The settings that each arm tries, such as `[{"lr": 1e-3, "batch_size": 32}]`, or a
            mapping with such a list for each arm, all equally long. By default three learning rates
            and a halved batch. With one setting or none, nothing is tuned.
        widening: How many further settings a baseline may try, if its best is at the edge of its
            tries or it stays on a plateau. By default 4.
        baselines: The labels of the arms to measure against. plain need not be among the methods.
        expert: If a method stays on a coarse grid, also race a tuned plain on that grid.
        ladder: A baseline's other budgets, as multiples of `seconds`, or a mapping with such a list
            for each baseline.
        tune_at: The budget at which baselines are tuned, as a multiple of `seconds`.
        metric: The name of the quality to compare. By default the first metric.
        jobs: How many trials run at once, each in its own process with its share of the threads.
        out: The folder for compare.json, compare.txt and compare.png.
        overwrite: Discard the trials that the folder already holds. By default they are kept.
        progress: Report the cost and each trial on standard error.
    """

    methods: Sequence[Any] | Mapping[str, Any] = option(("progressive",), flag=list[str])
    seconds: float | None = option(None, check=check_positive)
    seeds: int | Sequence[int] = option(3, flag=int)
    tries: Sequence[Mapping[str, float]] | Mapping[str, Sequence[Any]] | None = option(
        None, flag=list[dict[str, Any]] | dict[str, list[dict[str, Any]]]
    )
    widening: int | None = option(None, check=checks.integer_from(0))
    baselines: Sequence[str] = option(("plain",), flag=list[str])
    expert: bool = True
    ladder: Sequence[float] | Mapping[str, Sequence[float]] = option(
        (0.25, 0.5, 2, 4, 8), flag=list[float] | dict[str, list[float]]
    )
    tune_at: float = option(1.0, check=check_positive)
    metric: str | None = None
    jobs: int = option(1, check=checks.integer_from(1))
    out: str | Path | None = option(None, check=checks.folder_path, flag=str)
    overwrite: bool = False
    progress: bool = option(True, flag=False)
