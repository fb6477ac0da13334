"""The table of built-in optimizers. It names their classes, so that `--help` needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Betas = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class OptimizerInfo:
    """How to build an optimizer, and the defaults that suit it.

    Args:
        import_path: Its class, which takes `(parameters, lr=, weight_decay=)`.
        lr: The default peak learning rate.
        arguments: Returns the class's further arguments, given the Adam betas that suit the task.
        can_fuse: Whether the class takes `fused`.
        multiplies_matrices: Whether a step costs far more than a few copies of the weights, so that
            the planner has to time it.
        long_decay: Whether the learning rate should fall over most of the run.
        averages_early_stop: Whether the weights are averaged if `stop_at` may end the run early.
        wants_large_batches: Whether large samples with one target each still get a full batch.
        few_norms_lr: The default rate for a model with few normalisation layers or none, whose
            activations grow with its weights.
        few_batch_norms_lr: The default rate if one of those few is a batch norm.
        wide_head_lr: The default rate for a model with a linear layer of very many inputs, whose
            outputs a step changes in proportion.
    """

    import_path: str
    lr: float = 1e-3
    arguments: Callable[[Betas], dict[str, Any]] = lambda betas: {}
    can_fuse: bool = False
    multiplies_matrices: bool = False
    long_decay: bool = False
    averages_early_stop: bool = False
    wants_large_batches: bool = False
    few_norms_lr: float | None = None
    few_batch_norms_lr: float | None = None
    wide_head_lr: float | None = None


OPTIMIZERS = {
    "adamw": OptimizerInfo(
        import_path="torch.optim.AdamW",
        lr=1e-3,
        arguments=lambda betas: {"betas": betas},
        can_fuse=True,
    ),
    "muon": OptimizerInfo(
        import_path="coarsefine.optim.muon.Muon",
        lr=1e-2,
        # Blocks keep the work in proportion to the weights, however wide the layers are.
        arguments=lambda betas: {"beta2": betas[1], "block_rows": 128},
        multiplies_matrices=True,
        long_decay=True,
        averages_early_stop=True,
        wants_large_batches=True,
        few_norms_lr=4e-3,
        # In Neuron Inverter, whose one batch norm follows a ReLU, the usual rate kills features and
        # leaves over ten times the error.
        few_batch_norms_lr=1e-3,
        wide_head_lr=4e-3,
    ),
}
"""Each key is the class's name in lower case, since a comparison identifies it by that name."""

USER_SUPPLIED = OptimizerInfo(import_path="torch.optim.Optimizer")
"""The defaults for an optimizer that is not in the table."""
