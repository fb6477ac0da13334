"""Every training option, and the defaults of `fit` and of the command."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from coarsefine.config import checks
from coarsefine.config.budget import Budget
from coarsefine.config.optimizers import OPTIMIZERS, USER_SUPPLIED, OptimizerInfo
from coarsefine.config.options import Options, option, values_of
from coarsefine.config.restoration import Restoration
from coarsefine.config.tuning import Tuning
from coarsefine.errors import check_boolean, check_not_negative, check_positive
from coarsefine.plans import Method

if TYPE_CHECKING:
    import torch

DEFAULT_WEIGHT_DECAY = 0.05


class CommandDefaults:
    """Where the command's defaults differ from `fit`'s, since it knows its model and its files."""

    RESNET_LR = 3e-3
    """For the three built-in ResNets, if the options ask for AdamW. `fit` uses AdamW's usual."""
    LABEL_SMOOTHING = 0.1
    """For the task "classify". `fit` uses none."""
    VALUE_LOSS = "scaled-mse"
    """For vectors and fields, whose channels may be in different units. `fit` uses mse."""
    FLIP = True
    """For image files, if a check shows that it is safe. `fit` does not augment."""
    SHIFT = 0.0625
    """For image files, unless they are to be restored. `fit` does not augment."""
    STANDARDISE = True
    """`fit` gives the model its inputs as they are."""


TaskName = Literal[
    "classify",
    "regress",
    "segment",
    "field",
    "multi-label",
    "denoise",
    "deblur",
    "inpaint",
    "super-resolve",
]


LossName = Literal["cross-entropy", "dice", "dice-ce", "focal", "mse", "scaled-mse", "l1"]


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """What the targets mean, and how much of a sample a step sees.

    Args:
        task: classify, regress, segment or field. By default it is inferred from the targets.
            multi-label has a 0 or 1 for each class, as a vector or as a mask's channels.
            denoise, deblur, inpaint and super-resolve (in Python also a `Restoration`) corrupt
            clean samples, or take pairs as they are.
        ignore_index: The label of unlabelled cells or samples. 255 in masks is found by itself.
        patch: An edge, or one for each axis. Label maps and fields are trained on random patches,
            and evaluated and predicted with sliding windows; by default that is done if their
            shapes differ. For restoration, samples are cut into pieces of this size, and files by
            default into 128, unless they have one size of up to 256.
    """

    task: str | Restoration | None = option(None, flag=TaskName)
    ignore_index: int | None = option(None, check=checks.integer_from(-(2**31)), identity=True)
    patch: int | Sequence[int] | None = option(None, check=checks.edges, flag=list[int])

    @property
    def patch_edges(self) -> list[int] | None:
        return None if self.patch is None else checks.edges("patch", self.patch)


@dataclass(frozen=True, kw_only=True)
class Recipe(TargetOptions):
    """How to train.

    These are the options that all arms of a comparison share.

    Args:
        resolution: The finest grid on which the network runs: full, auto, or a factor by which
            it is coarser. What you get back always takes and returns full-size samples. By default
            it is auto for a built-in network under the method auto, and otherwise full.
        loss: cross-entropy, dice, dice-ce, focal, mse, l1, or scaled-mse, which measures each
            channel in its own deviation. In Python also `(outputs, targets) -> scalar`, which with
            a parameter `batch` also gets `batch.inputs` and `batch.spacing`. Values get mse by
            default, and in the command scaled-mse. Labels get cross-entropy, but dice-ce if they
            are maps that are cut into patches or are mostly one class.
        step: `step(model, batch)` returns the loss, or a dict of "loss" and other numbers to log.
            The batch has the structure that the data gave it, and needs no targets.
        metrics: Callables of `(outputs, targets)` or torchmetrics objects, in a list or a dict.
            With `step` also callables of `(model, batch)`, by those names.
        label_smoothing: For cross-entropy and dice-ce. By default none in Python, and 0.1 for
            classes in the command.
        keys: Where a sample that is a mapping has its inputs and targets, such as
            `("image", "label")`. Either may be a tuple of keys.
        kinds: What an entry of a sample is, where its shape does not tell: "field", "label map",
            "noise", "boxes", "points" or "other", by its key in a dict, or by a name such as
            "inputs[1]". Boxes are x1, y1, x2, y2 and points x, y, in cells.
        periodic: The spatial axes that wrap around, or true for all.
        keep_axes: The spatial axes that are never coarsened or cropped, such as time or frequency.
        class_weights: Each class's weight in a built-in loss, or balanced, for weights that are
            inverse to the classes' counts.
        keep: Return the last model, which is the default, or the best that was evaluated.
        patience: End after so many evaluations at the plan's last level without a gain.
        batch_size: Of all ranks together. By default a loader's own, or else up to 32, and fewer
            for large samples.
        accumulate: How many batches make up one optimizer step.
        lr: The peak learning rate. By default that of your optimizer, or else it is chosen for
            the optimizer and the model, as `coarsefine plan` shows.
        weight_decay: By default that of your optimizer, or else 0.05.
        optimizer: A built-in one, such as muon or adamw. In Python also
            `(parameters) -> Optimizer`. By default it is chosen for the model, but is adamw if you
            set lr, weight_decay or scheduler.
        pretrained: Whether the model has learned weights, which training should spare. By default
            the library finds out.
        clip: The largest norm of a step's gradient. By default there is no limit.
        average: Whether the weights that are evaluated and returned are a moving average. By
            default they are under muon with `stop_at`.
        scheduler: `(optimizer, steps) -> LRScheduler`, spread over the budget, or `(optimizer)`,
            advanced at every step. By default a warm-up, a plateau and a linear decay.
        augment: `(inputs, targets) -> (inputs, targets)` on a batch at the current level.
        device: By default the model's accelerator, else the machine's, else the CPU.
        tuning: Settings for speed: threads, memory format, precision, compiling and the cache.
    """

    resolution: str | float | None = option(
        None, check=checks.resolution, flag=float | str, identity=True
    )
    loss: "str | Callable[..., torch.Tensor] | None" = option(
        None,
        check=checks.name_or(
            get_args(LossName), checks.callable_like("torch.nn.functional.cross_entropy")
        ),
        flag=LossName,
    )
    step: Callable[..., Any] | None = option(
        None, check=checks.callable_like("lambda model, batch: loss"), flag=False
    )
    metrics: Any = option(None, flag=False)
    label_smoothing: float | None = option(None, check=checks.share_below_one, identity=True)
    keys: tuple[Any, Any] | None = option(None, check=checks.input_and_target_keys, flag=False)
    kinds: Mapping[str, Any] | None = option(None, check=checks.entry_kinds, flag=False)
    periodic: bool | Sequence[int] | None = option(
        None, check=checks.axes, flag=list[bool | int], identity=True
    )
    keep_axes: int | Sequence[int] | None = option(
        None, check=checks.axes, flag=list[int], identity=True
    )
    class_weights: str | Sequence[float] | None = option(
        None, check=checks.class_weights, flag=list[float | str], identity=True
    )
    keep: Literal["last", "best"] | None = option(
        None, check=checks.one_of("last", "best"), identity=True
    )
    patience: int | None = option(None, check=checks.integer_from(1), identity=True)
    batch_size: int | None = option(None, check=checks.integer_from(1))
    accumulate: int = option(1, check=checks.integer_from(1), identity=True)
    lr: float | None = option(None, check=check_positive)
    weight_decay: float | None = option(None, check=check_not_negative)
    optimizer: "str | Callable[..., torch.optim.Optimizer] | None" = option(
        None,
        check=checks.name_or(
            OPTIMIZERS,
            checks.callable_like(
                "lambda parameters: torch.optim.SGD(parameters, lr=0.1)", classes_allowed=True
            ),
        ),
        flag=Literal[*OPTIMIZERS],
    )
    pretrained: bool | None = option(None, check=check_boolean)
    clip: float | None = option(None, check=check_positive, identity=True)
    average: bool | None = option(None, check=check_boolean, identity=True)
    scheduler: Callable[..., Any] | None = option(
        None,
        check=checks.callable_like(
            "lambda optimizer, steps: CosineAnnealingLR(optimizer, steps)", classes_allowed=True
        ),
        flag=False,
    )
    augment: "Callable[..., tuple[torch.Tensor, torch.Tensor]] | None" = option(
        None, check=checks.callable_like("coarsefine.Augment()"), flag=False
    )
    device: "str | torch.device | None" = option(None, flag=str)
    tuning: Tuning | None = option(None, check=checks.tuning_object, flag=False)

    @property
    def tuning_or_default(self) -> Tuning:
        return self.tuning or Tuning()

    @property
    def user_loss(self) -> "Callable[..., torch.Tensor] | None":
        """The user-supplied loss, or None for a built-in one."""
        return self.loss if callable(self.loss) else None

    @property
    def optimizer_name(self) -> str | None:
        """The name of the built-in optimizer, or None for a factory or until one is chosen."""
        return None if callable(self.optimizer) else self.optimizer

    @property
    def optimizer_info(self) -> OptimizerInfo:
        """The table's entry for the optimizer that is named, or else the general defaults."""
        return OPTIMIZERS.get(self.optimizer_name or "", USER_SUPPLIED)

    @property
    def adamw_settings(self) -> list[str]:
        """The options that are set, and whose values would not suit another optimizer."""
        return [n for n in ("lr", "weight_decay", "scheduler") if getattr(self, n) is not None]

    @property
    def asks_for_adamw(self) -> bool:
        return self.optimizer == "adamw" or (self.optimizer is None and bool(self.adamw_settings))


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """The method and its budget.

    Args:
        method: auto, plain, progressive, mrt, mrmf, mge, full-multiscale, windows or
            layer-parallel, or a mapping of its name and options. In Python also an object such as
            `MRMF(2)`, or one of your own with a method `plan(probe)`.
        epochs: A budget of passes over the data, all levels together. Give exactly one budget.
        steps: A budget of optimizer steps, all levels together.
        seconds: A budget of time, which leaves out reading the data and evaluating.
        seed: Decides the order of samples, augmentation and dropout, and in the command the
            initial weights.
    """

    method: str | Mapping[str, Any] | Method = option("auto", flag=dict[str, Any] | str)
    epochs: float | None = option(None, check=check_positive)
    steps: int | None = option(None, check=checks.integer_from(1))
    seconds: float | None = option(None, check=check_positive)
    seed: int = option(0, check=checks.integer_from(0), identity=True)

    @property
    def budget(self) -> Budget:
        return self.check_budget()

    def check_budget(self) -> Budget:
        """Return the budget, unless there is none or more than one. A resumed run needs none."""
        return Budget.of(self.epochs, self.steps, self.seconds)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The run.

    Args:
        out: The folder to write the run to.
        resume: Continue the run in that folder with its stored settings, or start it if there is
            none yet.
        overwrite: Replace the run in that folder.
        stop_at: End before the budget once validation reaches this value of the first metric, or
            all values of a mapping such as `{"accuracy": 0.9}`.
        metric: The one that `keep` and `patience` go by. By default the first.
        init_from: The folder of a finished run, whose weights this one starts from. On the same
            data that trains it for longer.
        evaluations: How many times to evaluate, the last at the end. By default up to 20, as long
            as they add no more than a tenth to the time.
        checkpoint_seconds: The time between checkpoints. 0 writes one after every step.
        tensorboard: Also log to `tensorboard` in the run folder. In Python it may name a folder.
        progress: Show progress on standard error, or in a notebook's cell.
        callbacks: Functions that are given each event of the run, as a dict, on the first rank.
            One that returns "stop" ends the run early.
    """

    out: str | Path | None = option(None, check=checks.folder_path, flag=str)
    resume: bool = False
    overwrite: bool = False
    stop_at: float | Mapping[str, float] | None = option(
        None, check=checks.metric_targets, flag=dict[str, float] | float, identity=True
    )
    metric: str | None = option(None, identity=True)
    init_from: str | Path | None = option(None, check=checks.folder_path, flag=str)
    evaluations: int | None = option(None, check=checks.integer_from(1))
    checkpoint_seconds: float = option(30.0, check=check_not_negative)
    tensorboard: bool | str | Path = option(False, flag=bool)
    progress: bool = option(True, flag=False)
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = option(
        (), check=checks.event_callbacks, flag=False
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(RunOptions, Recipe, PlanOptions):
    """All options of one training run."""

    @classmethod
    def of(cls, *parts: Recipe | PlanOptions | RunOptions, **changes: Any) -> "TrainConfig":
        """Return the config that has the values of `parts`, and then `changes`."""
        values = {name: value for part in parts for name, value in values_of(part).items()}
        return cls(**values | changes)
