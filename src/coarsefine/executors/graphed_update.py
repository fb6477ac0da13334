"""A CUDA graph of the optimizer's step, which for a small model launches more than a pass does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from coarsefine.errors import describe
from coarsefine.executors.fast_path import FALLBACK, DeviceLostError
from coarsefine.executors.graphs import MAX_RECORDINGS, captured, on_side_stream
from coarsefine.optim.updater import Updater, can_be_recorded
from coarsefine.runtime.devices import forbidding_waits
from coarsefine.runtime.torch_compat import foreach_copy_

NAME = "A CUDA graph of the update"
TOLERANCE = 0.01
"""A replay may differ from the eager update by this share of what that changes in a tensor."""


class GraphedUpdate:
    """Stands in for `Updater.eager_update`.

    An optimizer makes its state in its first step, so the graph is recorded during training: once
    two steps in a row have had the same tensors and settings, apart from the learning rate. Steps
    with any others run eagerly. Both kinds read the rate from the device, so they round alike.
    """

    _graph: Any

    def __init__(self, updater: Updater, device: torch.device) -> None:
        self._updater, self._optimizer, self._device = updater, updater.optimizer, device
        self._stream = torch.get_device_module(device).Stream()
        self._rates: list[Tensor] = []
        self._recordings_left = MAX_RECORDINGS
        self._last_setting: object = None
        self._recorded_in: object = None
        self.decisions: list[str] = []
        """Sentences on what has come of recording, for the caller to take."""

    @contextmanager
    def enabled(self) -> Iterator[None]:
        self._updater.graphed = self
        try:
            yield
        finally:
            self._updater.graphed = None

    def __call__(self) -> None:
        if not can_be_recorded(self._optimizer):  # A callback has added a hook.
            return self._updater.eager_update()
        setting = self._setting()
        is_steady, self._last_setting = setting == self._last_setting, setting
        with self._rates_on_device():
            if setting == self._recorded_in:
                self._replay()
            elif is_steady and self._recordings_left:
                self._record_and_update(setting)
            else:
                self._updater.eager_update()
        return None

    def _replay(self) -> None:
        pairs = zip(self._gradients, (parameter.grad for parameter in self._updated()), strict=True)
        if moved := [(place, gradient) for place, gradient in pairs if place is not gradient]:
            foreach_copy_(*map(list, zip(*moved, strict=True)))
        self._graph.replay()

    @torch.no_grad()
    def _record_and_update(self, setting: object) -> None:
        """Take this step eagerly, and keep a graph if it does the same from the same start."""
        self._recordings_left, self._recorded_in = self._recordings_left - 1, None
        self._drop_graph()
        self._gradients: list[Any] = [parameter.grad for parameter in self._updated()]
        # While these are held, no other tensor can get their addresses.
        self._held = [tensor.data for tensor in self._tensors()]
        changed = [*self._held, *self._gradients]
        try:
            start = [tensor.clone() for tensor in changed]
        except torch.OutOfMemoryError:
            self._give_up("has too little memory to be checked")
            return self._updater.eager_update()
        try:
            with on_side_stream(self._device, self._stream):
                with forbidding_waits(self._device):
                    self._updater.eager_update()
                results = [tensor.clone() for tensor in changed]
                self._capture()
                foreach_copy_(changed, start)
                self._graph.replay()
                if all(map(_agree, start, results, changed)):
                    self._recorded_in = setting
                    if self._recordings_left == MAX_RECORDINGS - 1:
                        self.decisions.append(f"{NAME} gives the eager weights, and is used.")
                    return None
                self._give_up("gave other weights")
        except DeviceLostError:
            raise
        except Exception as error:
            self._give_up(f"failed with {describe(error)}")
        foreach_copy_(changed, start)
        return self._updater.eager_update()

    def _capture(self) -> None:
        """torch's optimizers refuse a capture unless `capturable`, which a fused one ignores."""
        groups = [
            group for group in self._optimizer.param_groups if group.get("capturable") is False
        ]
        for group in groups:
            group["capturable"] = True
        try:
            self._graph = captured(self._updater.eager_update, self._device, self._stream)[0]
        finally:
            for group in groups:
                group["capturable"] = False

    def _drop_graph(self) -> None:
        """Destroying it after the next is recorded would free that one's cuBLAS workspace."""
        self._graph = None

    def _give_up(self, why: str) -> None:
        self._recordings_left, self._graph, self._gradients = 0, None, []
        self.decisions.append(f"{NAME} {why}. {FALLBACK}")

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """Schedulers and checkpoints see numbers. Only the update sees a tensor for each group."""
        groups = self._optimizer.param_groups
        given = [group["lr"] for group in groups]
        while len(self._rates) < len(groups):
            self._rates.append(torch.zeros((), dtype=torch.float32, device=self._device))
        for group, rate in zip(groups, self._rates, strict=False):
            group["lr"] = rate.fill_(group["lr"])
        try:
            yield
        finally:
            for group, lr in zip(groups, given, strict=True):
                group["lr"] = lr

    def _updated(self) -> list[Tensor]:
        groups = self._optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.grad is not None]

    def _tensors(self) -> list[Tensor]:
        """Return the weights that have a gradient, and their state."""
        updated, state = self._updated(), self._optimizer.state
        values = (value for parameter in updated for value in state.get(parameter, {}).values())
        return [*updated, *(value for value in values if isinstance(value, Tensor))]

    def _setting(self) -> object:
        """Return what a recorded update depends on, beside the values in its tensors."""
        options = [
            [value for name, value in group.items() if name not in ("params", "lr")]
            for group in self._optimizer.param_groups
        ]
        return options, [tensor.data_ptr() for tensor in self._tensors()]


def _agree(start: Tensor, eager: Tensor, replayed: Tensor) -> bool:
    """A step that diverges proves nothing, so it does not count as agreement."""
    return bool((replayed - eager).norm() <= TOLERANCE * (eager - start).norm())
