"""A call of a convolution, as shapes and arguments from which it can be made again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONVOLUTIONS = {
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
}


class Convolution(NamedTuple):
    function: Callable[..., Tensor]
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    positional: tuple[Any, ...]
    """The stride and all that follows it."""
    named: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any) -> "Convolution | None":
        """Return the call if it is a convolution of a batch. The bias is left out."""
        if function not in CONVOLUTIONS or len(args) < 2 or args[0].ndim != args[1].ndim:
            return None
        named = tuple((k, _hashable(v)) for k, v in (kwargs or {}).items() if k != "bias")
        shapes = tuple(args[0].shape), tuple(args[1].shape)
        return cls(function, *shapes, tuple(map(_hashable, args[3:])), named)

    @property
    def is_unsafe_in_cpu_bfloat16(self) -> bool:
        """Whether this is a shape on which torch's kernel cannot be tested by running it.

        On these, torch 2.13 writes past its memory, which can end the process, or leaves a part of
        a result unset, which a test finds only by luck.
        """
        _, channels, *grid = self.input_shape
        stride, padding = self._per_axis(0, "stride", 1), self._per_axis(1, "padding", 0)
        is_overstepped = (padding > 0) & (stride > grid)
        if len(grid) < 3:
            return bool(is_overstepped[-1])
        kernel = np.array(self.weight_shape[2:])
        is_overhung = (kernel > 3) & (kernel > grid)
        return bool(is_overstepped[1:].any() or is_overhung[:2].any() or grid[0] == channels == 1)

    def _per_axis(self, position: int, name: str, default: int) -> NDArray[Any]:
        """Return the stride or the padding along each axis."""
        if position < len(self.positional):
            value = self.positional[position]
        else:
            value = dict(self.named).get(name, default)
        if isinstance(value, str):
            value = [edge // 2 for edge in self.weight_shape[2:]] if value == "same" else 0
        return np.broadcast_to(value, len(self.input_shape) - 2)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
