"""`compare`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from coarsefine.api.signature import takes
from coarsefine.comparison.compare import Comparison, run_comparison
from coarsefine.comparison.trials import Workload
from coarsefine.config.comparison import CompareOptions
from coarsefine.config.options import names_of
from coarsefine.config.training import Recipe
from coarsefine.errors import check_choice
from coarsefine.runtime.distributed import failing_together
from coarsefine.training.preparation import TrainingData


@dataclass(frozen=True)
class CompareArguments(Recipe, CompareOptions):
    """What `compare` takes.

    Args:
        make_model: Returns a new, untrained model. It is called under each trial's seed.
        train: As in `fit`.
        val: As in `fit`, but required.
    """

    make_model: Callable[[], nn.Module]
    train: Any
    val: Any = None


@takes(CompareArguments)
def compare(
    make_model: Callable[[], nn.Module], train: Any, val: Any = None, **options: Any
) -> Comparison:
    """Measure how much longer a tuned baseline takes to reach each method's quality.

    Every arm tries the same number of settings, or a baseline more, and keeps its best. Each then
    trains for `seconds` with every seed. The baseline also trains at other budgets, each with a
    complete schedule, until two of them enclose the method's quality.
    """
    own = {name: options.pop(name) for name in names_of(CompareOptions) if name in options}
    for name in options:
        check_choice("An option that compare shares with fit", name, names_of(Recipe))
    recipe = Recipe(**{name: value for name, value in options.items() if value is not None})
    with failing_together(recipe.tuning):
        workload = Workload(make_model, TrainingData.of(train, val, recipe), recipe)
        return run_comparison(workload, CompareOptions(**own))
