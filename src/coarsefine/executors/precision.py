"""The precision of training passes: 16 bits, TF32 or full."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from coarsefine.runtime.devices import has_bfloat16, has_tf32, using_tf32
from coarsefine.runtime.torch_compat import map_leaves


class Precision:
    """An accelerator starts in 16 bits. A CPU starts in full, until the planner has timed both."""

    def __init__(self, device: torch.device, allowed: bool, allow_float16: bool) -> None:
        self._device, self._has_tf32 = device, has_tf32(device)
        self.can_use_bfloat16 = allowed and has_bfloat16(device)
        self.half: torch.dtype | None = None
        self.tf32 = allowed and self._has_tf32
        if self.can_use_bfloat16 and device.type != "cpu":
            self.half = torch.bfloat16
        elif allowed and allow_float16 and device.type == "cuda":
            self.half = torch.float16

    @property
    def name(self) -> str | None:
        return None if self.half is None else str(self.half).removeprefix("torch.")

    @property
    def title(self) -> str:
        """For messages."""
        return self.name or ("TF32" if self.tf32 else "full precision")

    @property
    def is_full(self) -> bool:
        return self.half is None and not self.tf32

    def use_bfloat16(self, wanted: bool) -> None:
        if self.can_use_bfloat16:
            self.half = torch.bfloat16 if wanted else None

    def give_up(self) -> None:
        """Use no 16 bits from now on, whatever is asked for."""
        self.half, self.can_use_bfloat16 = None, False

    def refine(self) -> None:
        """Go from 16 bits to TF32 if there is that, and otherwise to full precision, for good."""
        self.tf32 &= self.half is not None
        self.give_up()

    @contextmanager
    def in_full(self) -> Iterator[None]:
        half, tf32, self.half, self.tf32 = self.half, self.tf32, None, False
        try:
            yield
        finally:
            self.half, self.tf32 = half, tf32

    def products(self) -> AbstractContextManager[None]:
        """Surround a forward or backward pass, to say whether it may use TF32."""
        return using_tf32(self.tf32) if self._has_tf32 else nullcontext()

    def autocast(self, forward: Callable[[], Any], to_float32: bool = True) -> Any:
        """Return the result of `forward` in the precision of training."""
        if (half := self.half) is None:
            with self.products():
                return forward()
        # A weight that was cached under no_grad would get no gradient later in the pass.
        with self.products(), torch.autocast(self._device.type, half, cache_enabled=False):
            output = forward()
        if not to_float32:
            return output
        return map_leaves(Tensor, lambda x: x.float() if x.dtype == half else x, output)
