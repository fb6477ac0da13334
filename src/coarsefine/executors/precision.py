"""The precision of training passes: autocast, TF32 or float32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from coarsefine.runtime.devices import has_bfloat16, has_tf32, is_tf32_forbidden, using_tf32
from coarsefine.runtime.torch_compat import map_leaves


class Precision:
    """An accelerator starts with autocast. A CPU starts without, until the planner has timed it."""

    def __init__(self, device: torch.device, allowed: bool, allow_float16: bool) -> None:
        self._device, self._has_tf32 = device, has_tf32(device)
        self.can_use_bfloat16 = allowed and has_bfloat16(device)
        self.dtype: torch.dtype | None = None
        """The dtype of autocast, or None while autocast is off."""
        self.tf32 = allowed and self._has_tf32 and not is_tf32_forbidden()
        if self.can_use_bfloat16 and device.type != "cpu":
            self.dtype = torch.bfloat16
        elif allowed and allow_float16 and device.type == "cuda":
            self.dtype = torch.float16

    @property
    def name(self) -> str | None:
        """The name of autocast's dtype, as events and summaries store it."""
        return None if self.dtype is None else str(self.dtype).removeprefix("torch.")

    @property
    def title(self) -> str:
        """The precision as messages name it."""
        return self.name or ("TF32" if self.tf32 else "full precision")

    @property
    def is_full(self) -> bool:
        return self.dtype is None and not self.tf32

    def use_bfloat16(self, wanted: bool) -> None:
        if self.can_use_bfloat16:
            self.dtype = torch.bfloat16 if wanted else None

    def disable_autocast(self) -> None:
        """Use no autocast from now on, whatever is asked for."""
        self.dtype, self.can_use_bfloat16 = None, False

    def refine(self) -> None:
        """Go from autocast to TF32 if there is that, and otherwise to full precision, for good."""
        self.tf32 &= self.dtype is not None
        self.disable_autocast()

    @contextmanager
    def in_full(self) -> Iterator[None]:
        """Turn off autocast and TF32 temporarily."""
        dtype, tf32, self.dtype, self.tf32 = self.dtype, self.tf32, None, False
        try:
            yield
        finally:
            self.dtype, self.tf32 = dtype, tf32

    def tf32_mode(self) -> AbstractContextManager[None]:
        """Return a context for a forward or backward pass, which allows or forbids TF32."""
        return using_tf32(self.tf32) if self._has_tf32 else nullcontext()

    def autocast(self, forward: Callable[[], Any], to_float32: bool = True) -> Any:
        """Return the result of `forward` in the precision of training."""
        if (dtype := self.dtype) is None:
            with self.tf32_mode():
                return forward()
        # A weight that was cached under no_grad would get no gradient later in the pass.
        with self.tf32_mode(), torch.autocast(self._device.type, dtype, cache_enabled=False):
            output = forward()
        if not to_float32:
            return output
        return map_leaves(Tensor, lambda x: x.float() if x.dtype == dtype else x, output)
