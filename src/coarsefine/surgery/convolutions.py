"""A call of a convolution, as shapes and arguments from which it can be made again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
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


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
