"""A call of a convolution, as shapes and arguments from which it can be made again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

TRANSPOSED = {torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d}
CONVOLUTIONS = {torch.conv1d, torch.conv2d, torch.conv3d, *TRANSPOSED}


class Convolution(NamedTuple):
    function: Callable[..., Tensor]
    input_shape: tuple[int, ...]
    weight_shape: tuple[int, ...]
    positional: tuple[Any, ...]
    """The stride and all that follows it."""
    named: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any) -> "Convolution | None":
        """Return the call if it is a convolution. The bias is left out."""
        if function not in CONVOLUTIONS:
            return None
        given = dict(zip(("input", "weight"), args, strict=False)) | (kwargs or {})
        inputs, weight = given.pop("input"), given.pop("weight")
        if inputs.ndim < weight.ndim:  # One sample, without a batch axis.
            inputs = inputs[None]
        named = tuple((name, _hashable(value)) for name, value in given.items() if name != "bias")
        shapes = tuple(inputs.shape), tuple(weight.shape)
        return cls(function, *shapes, tuple(map(_hashable, args[3:])), named)

    @property
    def mixes_cells(self) -> bool:
        """Whether it is an ordinary convolution with a kernel of more than one cell."""
        return self.function not in TRANSPOSED and max(self.weight_shape[2:]) > 1

    @property
    def output_edge(self) -> float:
        """The longest edge of an ordinary convolution's output, if it is padded."""
        return float(max(self.input_shape[2:] / self._per_axis(0, "stride", 1)))

    @property
    def is_unsafe_in_cpu_bfloat16(self) -> bool:
        """Whether this is a shape on which torch's kernel cannot be tested by running it.

        On these, the backward pass of torch 2.13 writes past its memory, which can end the process,
        or a part of a result is left unset, which a test finds only by luck.
        """
        grid, kernel = np.array(self.input_shape[2:]), np.array(self.weight_shape[2:])
        stride, padding = self._per_axis(0, "stride", 1), self._per_axis(1, "padding", 0)
        if self.function in TRANSPOSED:  # Its gradients come from the convolution that undoes it.
            grid = (grid - 1) * stride + kernel - 2 * padding
        under_stride = (padding > 0) & (grid < stride)
        if len(grid) < 3:
            return bool(under_stride[-1])
        under_large_kernel = (kernel > 3) & (grid < kernel)
        is_one_plane = self.input_shape[1:3] == (1, 1)
        return bool(under_stride[1:].any() or under_large_kernel[:2].any() or is_one_plane)

    def _per_axis(self, position: int, name: str, default: int) -> NDArray[Any]:
        """Return the stride or the padding along each axis."""
        if position < len(self.positional):
            value = self.positional[position]
        else:
            value = dict(self.named).get(name, default)
        if isinstance(value, str):
            value = tuple(edge // 2 for edge in self.weight_shape[2:]) if value == "same" else 0
        values = value if isinstance(value, tuple) else (value,)
        return np.broadcast_to([int(one) for one in values], len(self.input_shape) - 2)


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
