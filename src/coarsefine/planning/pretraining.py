"""Decides whether a model is pretrained, once for the optimizer, the batch size and the plan.

Any one sign of training is enough. A random model that is taken for a pretrained one only learns
more slowly, whereas a pretrained one that is taken for random loses what it knew.
"""

from dataclasses import replace

from torch import nn

from coarsefine.config.training import TrainConfig
from coarsefine.surgery.weights import sign_of_training
from coarsefine.tasks.problem import Problem


def decide_pretrained(model: nn.Module, problem: Problem) -> tuple[Problem, str]:
    """Return the problem with its option `pretrained` set, and the evidence as a sentence.

    All ranks call it. Only the first rank's weights count, as the others are overwritten.
    """
    pretrained, why = problem.group.run_on_leader(lambda: _evidence(model, problem.config))
    verdict = "is pretrained" if pretrained else "learns from scratch"
    config = replace(problem.config, pretrained=pretrained)
    return problem.with_config(config), f"The model {verdict}: {why}."


def is_pretrained(problem: Problem) -> bool:
    """Return the answer in a problem that came from `decide_pretrained`."""
    assert problem.config.pretrained is not None
    return problem.config.pretrained


def _evidence(model: nn.Module, config: TrainConfig) -> tuple[bool, str]:
    if config.pretrained is not None:
        return config.pretrained, "the option pretrained says so"
    if config.init_from is not None:
        return True, f"it starts from the run in {config.init_from}"
    if sign := sign_of_training(model):
        return True, sign
    return False, "its weights show no sign of training"
