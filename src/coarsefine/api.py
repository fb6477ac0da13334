"""`fit`: the public arguments, and their documentation."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine import methods
from coarsefine.config.budget import Budget
from coarsefine.config.restoration import Restoration
from coarsefine.config.training import Recipe
from coarsefine.config.tuning import Tuning
from coarsefine.errors import CoarsefineError
from coarsefine.methods import Method
from coarsefine.report.tensorboard import TensorBoardLogger
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.run import Output, Run, posed, train_model


def fit(
    model: nn.Module,
    train: Any,
    val: Any = None,
    *,
    loss: Callable[..., Tensor] | None = None,
    metrics: Any = None,
    method: str | Method = "auto",
    epochs: float | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    stop_at: float | Mapping[str, float] | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    lr: float | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
    scheduler: Callable[..., Any] | None = None,
    augment: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    task: str | Restoration | None = None,
    ignore_index: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    evaluations: int | None = None,
    checkpoint_seconds: float = 30.0,
    tuning: Tuning | None = None,
    progress: bool = True,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
    tensorboard: bool | str | Path = False,
) -> Run:
    """Train `model` in place, coarse to fine, and measure it at full resolution.

    Under torchrun every rank calls it alike, and each gets the same model and result.

    Args:
        model: Any module. It keeps its class, `state_dict` keys and shapes, device and modes.
        train: `(inputs, targets)` as tensors or arrays, channels first; a map-style `Dataset`; or a
            `DataLoader`. Values reach the model as given, but for resampling and a cast to float.
        val: Held-out data, in any of the same forms.
        loss: `(outputs, targets) -> scalar`. By default cross-entropy, or the mean squared error.
        metrics: Callables of `(outputs, targets)` or torchmetrics objects, in a list or a dict.
        method: "auto", "plain", "progressive", "mrt", "mrmf", "mge", "full-multiscale",
            "windows" or "layer-parallel", or an object like `MRMF(2)`.
        epochs: A budget of passes over the data, all levels together. Give exactly one budget.
        steps: A budget of optimizer steps, all levels together.
        seconds: A budget of time, which leaves out reading the data and evaluating.
        stop_at: End before the budget once `val` reaches this value of the first metric, or all
            of a mapping such as `{"accuracy": 0.9}`.
        batch_size: Of all ranks together. By default the loader's, or up to 32.
        accumulate: How many batches make up one optimizer step.
        lr: The peak learning rate. By default that of `optimizer`, or 1e-3.
        optimizer: `(parameters) -> Optimizer`. By default fused AdamW with weight decay 0.05.
        scheduler: `(optimizer, steps) -> LRScheduler`, spread over the budget, or `(optimizer)`,
            advanced at every step. By default a warm-up, a plateau and a linear decay.
        augment: `(inputs, targets) -> (inputs, targets)` on a batch at the current level.
        task: "classify", "regress", "segment" or "field". By default inferred from the targets.
            "denoise", "deblur", "inpaint", "super-resolve" or a `Restoration` also take clean
            samples with no targets, and corrupt them.
        ignore_index: The label of unlabelled cells or samples.
        seed: Decides the order of samples, augmentation and dropout.
        device: By default the model's accelerator, else CUDA if there is one, else the CPU.
        out: The folder to write the run to.
        resume: Continue the run in `out`, or start it if there is none yet.
        overwrite: Replace the run in `out`.
        evaluations: How many times to evaluate, the last at the end. By default up to 20, as long
            as they add no more than a fifth to the time.
        checkpoint_seconds: The time between checkpoints. 0 writes one after every step.
        tuning: The settings of the tuned path, and switches for its process-wide effects.
        progress: Show progress on standard error, or in a notebook's cell.
        callbacks: Functions that are given each event of the run, as a dict, on the first rank.
        tensorboard: A folder to log to, or True for `tensorboard` inside `out`.

    Raises:
        CoarsefineError: For bad input, before training starts.
        DivergedError: If the loss stops being finite.
    """
    budget = Budget.of(epochs, steps, seconds)
    recipe = Recipe(
        loss=loss,
        metrics=metrics,
        batch_size=batch_size,
        accumulate=accumulate,
        stop_at=stop_at,
        lr=lr,
        optimizer=optimizer,
        scheduler=scheduler,
        augment=augment,
        ignore_index=ignore_index,
        seed=seed,
        device=device,
        tuning=tuning or Tuning(),
        evaluations=evaluations,
        checkpoint_seconds=checkpoint_seconds,
    )
    folder = None if out is None else RunFolder(out)
    listeners = {"callbacks": _listed(callbacks), "board": _board(tensorboard, folder)}
    output, chosen = (
        Output(folder, resume, overwrite, progress, **listeners),
        methods.resolve(method),
    )
    train, val, recipe = posed(task, train, val, recipe)
    return train_model(model, train, val, chosen, budget, recipe, output)


def _listed(callbacks: Any) -> Any:
    listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in listed:
        if not callable(callback) or isinstance(callback, type):
            raise CoarsefineError(f"A callback must be a function of one event; got {callback!r}.")
    return listed


def _board(tensorboard: bool | str | Path, folder: RunFolder | None) -> TensorBoardLogger | None:
    if isinstance(tensorboard, str | PathLike):
        return TensorBoardLogger(Path(tensorboard).expanduser())
    if not tensorboard:
        return None
    if tensorboard is not True or folder is None:
        raise CoarsefineError("tensorboard must be a folder, or True together with out.")
    return TensorBoardLogger(folder.path / "tensorboard")
