"""Mixed precision: the 16-bit type in which training passes run, if there is one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coarsefine.runtime.devices import has_bfloat16
from coarsefine.runtime.torch_compat import map_leaves


class Precision:
    """A GPU starts in 16 bits. A CPU starts in full precision, until the planner has timed both."""

    def __init__(self, device: torch.device, allowed: bool, allow_float16: bool) -> None:
        self._device = device
        self.can_use_bfloat16 = allowed and has_bfloat16(device)
        self.half: torch.dtype | None = None
        if allowed and device.type == "cuda":
            if self.can_use_bfloat16:
                self.half = torch.bfloat16
            elif allow_float16:
                self.half = torch.float16

    @property
    def name(self) -> str | None:
        return None if self.half is None else str(self.half).removeprefix("torch.")

    def use_bfloat16(self, wanted: bool) -> None:
        if self.can_use_bfloat16:
            self.half = torch.bfloat16 if wanted else None

    def give_up(self) -> None:
        """Stay in full precision from now on, whatever is asked for."""
        self.half, self.can_use_bfloat16 = None, False

    def autocast(self, forward: Callable[[], Any], to_float32: bool = True) -> Any:
        """Return the result of `forward` in the precision of training."""
        if (half := self.half) is None:
            return forward()
        # A weight that was cached under no_grad would get no gradient later in the pass.
        with torch.autocast(self._device.type, half, cache_enabled=False):
            output = forward()
        if not to_float32:
            return output
        return map_leaves(Tensor, lambda x: x.float() if x.dtype == half else x, output)
