"""The Lightning callback. Users import it from `coarsefine.lightning`."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.data.samples import window_positions
from coarsefine.errors import CoarsefineError, describe
from coarsefine.integrations.external_loop import ExternalLoop, supported_method
from coarsefine.plan import Method
from coarsefine.training.evaluation import CALIBRATION_SAMPLES

KEPT_BATCHES = 8


class CoarseToFine(Callback):
    """Gives `training_step` its batches on ever finer grids.

    The model has its full size and full-resolution batch-norm statistics for every validation and
    checkpoint, and at the end.

    Args:
        method: "progressive", "windows" or "plain", or such an object with options.
        network: The name of the submodule that turns inputs into outputs. By default the
            LightningModule itself if it has a `forward`, and else its only child with weights.
        keys: Where a batch has its inputs and its targets, such as `("image", "label")`.
        task: "classify", "regress", "segment" or "field", if the targets do not tell.
        preprocess: What `training_step` does to the inputs before the network, such as scaling.
            It must keep their shape.
    """

    def __init__(
        self,
        method: str | Method = "progressive",
        *,
        network: str | None = None,
        keys: tuple[Any, Any] = (0, 1),
        task: str | None = None,
        preprocess: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self._method, self._network, self._keys, self._task = (
            supported_method(method),
            network,
            keys,
            task,
        )
        self._preprocess = preprocess
        self._loop: ExternalLoop | None = None
        self._undo = ExitStack()
        self._recent: deque[Tensor] = deque()
        self._is_full_size = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        tensors = self._pair(batch)
        loop = self._loop or self._plan(trainer, pl_module, *tensors)
        level, self._is_full_size = loop.begin_step(trainer.global_step), False
        full = Batch(tuple(tensor.data for tensor in tensors), loop.problem.train.entries)
        self._recent.append(full.inputs.clone())
        coarse = full.at(level, window_positions(level, trainer.global_step, batch_idx, len(full)))
        # A callback cannot replace the batch, so its tensors get other storage for one step.
        for tensor, values in zip(tensors, coarse.tensors, strict=True):
            self._undo.callback(setattr, tensor, "data", tensor.data)
            rounds = values.is_floating_point() and not tensor.is_floating_point()
            tensor.data = (values.round() if rounds else values).to(tensor.dtype).contiguous()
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
                batches = [Batch.of_inputs(x.clone()) for x in self._recent if len(x) > 1]
                if self._preprocess is None:
                    batches = list(map(self._loop.problem.preprocessor.inputs, batches))
                self._loop.restore_full_size(batches)
        self._is_full_size = True

    def _pair(self, batch: Any) -> tuple[Tensor, Tensor]:
        try:
            inputs, targets = (batch[key] for key in self._keys)
            if isinstance(batch, Tensor) or not all(
                isinstance(x, Tensor) for x in (inputs, targets)
            ):
                raise TypeError("they are not two tensors")
        except (LookupError, TypeError, ValueError) as error:
            raise CoarsefineError(
                f"A batch has no inputs and targets at {self._keys!r}: {describe(error)}. Say "
                "where they are, as in CoarseToFine(keys=('image', 'label'))."
            ) from error
        return inputs, targets

    def _plan(self, trainer: Trainer, module: LightningModule, *batch: Tensor) -> ExternalLoop:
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
            self._task,
            self._preprocess,
        )
        if trainer.world_size > 1:
            self._loop.refuse_resizing()
        self._recent = deque(
            maxlen=min(KEPT_BATCHES, math.ceil(CALIBRATION_SAMPLES / len(batch[0])))
        )
        return self._loop

    def _find_network(self, module: LightningModule) -> nn.Module:
        children = {n: child for n, child in module.named_children() if list(child.parameters())}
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
