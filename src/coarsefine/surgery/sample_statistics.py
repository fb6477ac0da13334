"""Takes out of a forward pass what a model computes from statistics of a whole sample."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

NORMS = {F.group_norm, F.instance_norm, F.layer_norm}
MEANS = {
    F.adaptive_avg_pool1d,
    F.adaptive_avg_pool2d,
    F.adaptive_avg_pool3d,
    Tensor.mean,
    torch.mean,
}


class WithoutSampleStatistics(TorchFunctionMode):
    """Skips the norms of each sample, and puts ones in place of means over all cells.

    Such layers make every output depend on all of the input, but tell it nothing of any one place.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in NORMS and args:
            return args[0].clone()
        result = func(*args, **(kwargs or {}))
        is_pooled = func in MEANS and math.prod(result.shape[2:]) == 1
        return torch.ones_like(result) if is_pooled else result
