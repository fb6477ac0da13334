"""Counts the multiplications of torch's convolution and linear functions in a forward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from coarsefine.surgery.convolutions import CONVOLUTIONS, TRANSPOSED, by_name


class ProductCounter(TorchFunctionMode):
    """While it is active, `count` grows by the products of convolutions and linear layers."""

    count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in CONVOLUTIONS or func is F.linear:
            given = by_name(args, kwargs)
            # One row of the weight meets each output, or if it is transposed, each input.
            values = given["input"] if func in TRANSPOSED else result
            self.count += values.numel() * math.prod(given["weight"].shape[1:])
        return result
