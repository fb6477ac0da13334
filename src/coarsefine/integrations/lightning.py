"""The Lightning callback. Users import it from `coarsefine.lightning`."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from coarsefine.config.training import Recipe
from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.data.mappings import picked
from coarsefine.data.structure import Columns, flattened, has_parts
from coarsefine.errors import CoarsefineError
from coarsefine.integrations.external_loop import ExternalLoop, copy_in, supported_method
from coarsefine.plans import Method
from coarsefine.runtime.torch_compat import tensors_in
from coarsefine.tasks.entries import FEW_LABELS
from coarsefine.training.evaluation import CALIBRATION_SAMPLES
from coarsefine.training.stages import LAST_STRETCH

RECENT_BATCHES = 8


class CoarseToFine(Callback):
    """Gives `training_step` its batches on ever finer grids.

    The model has its full size and full-resolution batch-norm statistics for every validation and
    checkpoint, and at the end.

    Args:
        method: "progressive", "auto", "windows" or "plain", or such an object with options.
        network: The name of the submodule that turns inputs into outputs. By default the
            LightningModule itself if it has a `forward`, and else its only child with weights.
        keys: Where a batch has its inputs and its targets, such as `("image", "label")`. Either
            may be a tuple of keys. The batch's other tensors on the grid follow the level too.
        task: "classify", "regress", "segment" or "field", if the targets do not tell.
        preprocess: What `training_step` does to the inputs before the network, such as scaling.
            It must keep their shape.
        kinds: As in `fit`.
        periodic: As in `fit`.
        keep_axes: As in `fit`.
        pretrained: As in `fit`. It affects the levels, since the optimizer is the module's own.
        patch: As in `fit`. `training_step` then gets one random patch of each sample in a batch.
    """

    def __init__(
        self,
        method: str | Method = "progressive",
        *,
        network: str | None = None,
        keys: tuple[Any, Any] = (0, 1),
        task: str | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
        kinds: Mapping[str, str] | None = None,
        periodic: bool | Sequence[int] | None = None,
        keep_axes: int | Sequence[int] | None = None,
        pretrained: bool | None = None,
        patch: int | Sequence[int] | None = None,
    ) -> None:
        self._method, self._network, self._keys = supported_method(method), network, keys
        self._recipe = Recipe(
            task=task,
            kinds=kinds,
            periodic=periodic,
            keep_axes=keep_axes,
            pretrained=pretrained,
            patch=patch,
        )
        self._users_min_steps: int | None = None
        self._preprocess = preprocess
        self._loop: ExternalLoop | None = None
        self._undo = ExitStack()
        self._recent: deque[Batch] = deque()
        self._is_full_size = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        columns = self._columns(batch)
        tensors, loop = columns.values, self._loop or self._plan(trainer, pl_module, columns)
        self._hold_early_stop(trainer, loop)
        level, self._is_full_size = loop.begin_step(trainer.global_step), False
        full = Batch(tuple(tensor.data for tensor in tensors), loop.problem.train.entries)
        full, coarse = loop.problem.train.at_level(full, level, trainer.global_step, batch_idx)
        inputs = slice(full.input_count)
        self._recent.append(Batch(full.tensors[inputs], full.entries[inputs]).clone())
        # A callback cannot replace the batch, so its tensors get other storage for one step.
        for tensor, values in zip(tensors, coarse.tensors, strict=True):
            self._undo.callback(setattr, tensor, "data", tensor.data)
            rounds = values.is_floating_point() and not tensor.is_floating_point()
            tensor.data = (values.round() if rounds else values).to(tensor).contiguous()
        self._undo.enter_context(loop.computing(level, tensors[0]))

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._undo.close()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_full_size()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_full_size()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_full_size:
            return
        self._restore_full_size()
        checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
        if "optimizer_states" in checkpoint:
            states = map(trainer.strategy.optimizer_state, trainer.optimizers)
            checkpoint["optimizer_states"] = list(states)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_full_size()
        if self._loop is not None:
            trainer.fit_loop.epoch_loop.min_steps = self._users_min_steps
        self._loop, self._recent = None, deque()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._recent.clear()  # The device may be out of memory.
        self.on_train_end(trainer, pl_module)

    def _restore_full_size(self) -> None:
        self._undo.close()
        if self._loop is not None and not self._is_full_size:
            # Statistics made in inference mode could not be used in training afterwards.
            with torch.inference_mode(False):
                batches = [batch.clone() for batch in self._recent if len(batch) > 1]
                if self._preprocess is None:
                    batches = list(map(self._loop.problem.preprocessor.inputs, batches))
                self._loop.restore_full_size(batches)
        self._is_full_size = True

    def _hold_early_stop(self, trainer: Trainer, loop: ExternalLoop) -> None:
        """Keep a stop, such as `EarlyStopping` asks for, from ending the run on a coarse grid.

        Lightning goes on until `min_steps`, so that shows a stop in time to take some last steps.
        """
        step, epochs = trainer.global_step, trainer.fit_loop.epoch_loop
        if not (left := loop.steps_left_coarse(step)):
            return
        if trainer.should_stop:
            loop.move_to_last_level()
            left = math.ceil(LAST_STRETCH * step)
        epochs.min_steps = max(self._users_min_steps or 0, step + left + 1)

    def _columns(self, batch: Any) -> Columns:
        """Return the batch's own tensors: the inputs, the targets, and others on their grids."""
        try:
            pair = picked(batch, self._keys)
            columns = flattened(
                *pair, (has_parts(pair[0], True), has_parts(pair[1], True)), "a batch"
            )
        except CoarsefineError:
            columns = None
        if isinstance(batch, Tensor) or not (columns and all(map(torch.is_tensor, columns.values))):
            raise CoarsefineError(
                f"A batch has no inputs and targets at {self._keys!r}. Say where they are, as in "
                "CoarseToFine(keys=('image', 'label'))."
            )
        named = Batch(*columns)
        dims = len(named.grid)
        grids = named.grid, tuple(named.targets.shape[1:][-dims:]) if dims > 1 else named.grid
        others = [
            tensor
            for tensor in {id(x): x for x in tensors_in(batch)}.values()
            if tensor.ndim > max(dims, 2)
            and tensor.shape[-dims:] in grids
            and len(tensor) == len(named)
            if not any(tensor is known for known in columns.values)
        ]
        if not others:
            return columns
        # The loss is the module's own, so the further targets only need names.
        count = named.input_count
        places = range(len(columns.values) - count + len(others))
        targets = [Entry("target", "other", place) for place in places]
        return Columns((*columns.values, *others), (*columns.entries[:count], *targets))

    def _plan(self, trainer: Trainer, module: LightningModule, batch: Columns) -> ExternalLoop:
        if not 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
            raise CoarsefineError(
                "CoarseToFine needs to know how long the training is. Give the Trainer max_steps, "
                "or max_epochs and a loader with a length."
            )
        steps *= len(trainer.optimizers) if trainer.max_steps < 0 else 1
        network = self._find_network(module)
        self._loop = ExternalLoop(
            network,
            trainer.optimizers,
            batch,
            self._method,
            int(steps),
            self._preprocess,
            replace(
                self._recipe,
                kinds=_kinds_of_extras(batch, self._keys) | dict(self._recipe.kinds or {}),
            ),
            [one for one in _averages_in(trainer, module) if copy_in(one, network) is not None],
        )
        self._users_min_steps = trainer.min_steps
        if trainer.world_size > 1:
            self._loop.refuse_resizing()
        self._recent = deque(
            maxlen=min(RECENT_BATCHES, math.ceil(CALIBRATION_SAMPLES / len(batch.values[0])))
        )
        return self._loop

    def _find_network(self, module: LightningModule) -> nn.Module:
        children = {n: child for n, child in module.named_children() if list(child.parameters())}
        children = {
            n: child for n, child in children.items() if not isinstance(child, AveragedModel)
        }
        if self._network in dict(module.named_modules()):
            return module.get_submodule(self._network or "")
        if self._network is None and type(module).forward is not LightningModule.forward:
            return module
        if self._network is None and len(children) == 1:
            return next(iter(children.values()))
        raise CoarsefineError(
            f"network must name the submodule that turns inputs into outputs, such as one of "
            f"{', '.join(children)}; got {self._network!r}."
        )


def _kinds_of_extras(batch: Columns, keys: tuple[Any, Any]) -> dict[str, str]:
    """Take further integer tensors with many values for pictures, since nobody has named them."""
    named = len(keys[1]) if isinstance(keys[1], tuple | list) else 1
    targets = [pair for pair in zip(*batch, strict=True) if pair[1].role == "target"]
    return {
        entry.name: "field"
        for tensor, entry in targets[named:]
        if tensor.ndim > 2 and not tensor.is_floating_point() and len(tensor.unique()) > FEW_LABELS
    }


def _averages_in(trainer: Trainer, module: LightningModule) -> list[nn.Module]:
    """Return the moving averages that the module, or a callback like `WeightAveraging`, has."""
    held = [
        *module.modules(),
        *(x for one in vars(trainer)["callbacks"] for x in vars(one).values()),
    ]
    return [one for one in held if isinstance(one, AveragedModel)]
