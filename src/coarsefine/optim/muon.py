"""Muon (Jordan et al., 2024) for a whole convolutional network."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from coarsefine.errors import CoarsefineError, check_integer, check_not_negative

STEPS = 4
COEFFICIENTS = 3.4445, -4.775, 2.0315
"""One Newton-Schulz step takes each singular value s to a s + b s³ + c s⁵."""
ADAMW_RMS = 0.2
"""The typical size of AdamW's update of one weight, in units of the learning rate."""
FEWEST_ROWS = 32
"""A linear layer with fewer outputs is taken for the model's last, and is left to AdamW."""
USUAL_INPUTS = 128
"""AdamW moves an output in proportion to its inputs, so a wider layer gets a lower rate."""


def orthogonalise(matrices: Tensor) -> Tensor:
    """Return a stack of matrices with their singular values moved to between 0.66 and 1.21.

    It takes four Newton-Schulz steps, which do not get that far with a singular value below a 200th
    of its matrix's norm.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    # Dividing by the largest entry first keeps the squares of tiny gradients from underflowing.
    x = x / x.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    x /= torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1)
    # A GPU may multiply with fewer digits, and rounding errors grow with each step on x xᵀ.
    at_once = STEPS if x.is_cpu else 2
    for _ in range(STEPS // at_once):
        x = _product_of_steps(x @ x.mT, at_once) @ x
    return x.mT if is_tall else x


def _product_of_steps(gram: Tensor, steps: int) -> Tensor:
    """Return the matrix by which some steps multiply x. A kernel's x xᵀ is far smaller than x."""
    product = factor = _step_factor(gram)
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = _step_factor(gram)
        product = factor @ product
    return product


def _step_factor(gram: Tensor) -> Tensor:
    """Return the matrix by which one step multiplies x, from x xᵀ."""
    a, b, c = COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def is_matrix(parameter: Tensor) -> bool:
    """Return whether a parameter is a convolution's kernel or a hidden linear layer's weight."""
    if parameter.ndim < 2 or parameter.is_complex():
        return False
    if parameter.ndim == 2:  # Its number of columns may change with the grid.
        return len(parameter) >= FEWEST_ROWS
    return 1 < len(parameter) < parameter.numel()


def _block_height(rows: int, columns: int, most: int | None) -> int:
    """Return the most rows, up to `most`, that divide a large matrix into equal blocks."""
    if most is None or min(rows, columns) <= most:
        return rows
    return next((height for height in range(most, most // 4, -1) if rows % height == 0), rows)


class Muon(Optimizer):
    """Muon for 1D, 2D and 3D kernels and hidden linear layers, and AdamW for all other parameters.

    A kernel's update is its Nesterov momentum as a matrix with one row for each entry of its first
    axis, orthogonalised, and scaled to the size of AdamW's. So one learning rate serves both. A
    linear layer counts as hidden if it has 32 outputs or more. For any other with over 128 inputs,
    the learning rate is lowered in proportion.

    Args:
        params: All of a model's parameters, or groups of them.
        lr: The learning rate. A few times AdamW's best is usual.
        momentum: Of the kernels, and AdamW's first beta.
        weight_decay: Decoupled from the gradient, as in AdamW.
        beta2: AdamW's second beta.
        eps: AdamW's epsilon.
        block_rows: Orthogonalise larger matrices in blocks of up to so many rows, which is cheaper.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        momentum: float = 0.9,
        weight_decay: float = 0.05,
        beta2: float = 0.999,
        eps: float = 1e-8,
        block_rows: int | None = None,
    ) -> None:
        given = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "beta2": beta2,
            "eps": eps,
        }
        defaults = {name: check_not_negative(name, value) for name, value in given.items()}
        for name in ("momentum", "beta2"):
            if defaults[name] >= 1:
                raise CoarsefineError(f"{name} must be below 1; got {given[name]!r}.")
        if block_rows is not None:
            check_integer("block_rows", block_rows)
        super().__init__(params, defaults | {"block_rows": block_rows})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Return the result of `closure`, if given."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            # Kernels of one shape go through the Newton-Schulz steps together.
            kernels: dict[object, list[Tensor]] = defaultdict(list)
            others: dict[float, list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter.grad.is_sparse:
                    raise CoarsefineError("Muon takes no sparse gradients. Set sparse=False.")
                if is_matrix(parameter):
                    kernels[parameter.shape, parameter.dtype, parameter.device].append(parameter)
                else:
                    others[self._lr_factor(parameter)].append(parameter)
            for alike in kernels.values():
                self._update_kernels(alike, group)
            for factor, alike in others.items():
                self._update_with_adamw(alike, group | {"lr": factor * group["lr"]})
        return loss

    def _lr_factor(self, parameter: Tensor) -> float:
        """Return the factor on AdamW's learning rate, which is below 1 for a wide linear layer.

        The first one is kept, since resizing a layer already rescales its moments to suit.
        """
        if parameter.ndim != 2:
            return 1.0
        factor = min(1.0, USUAL_INPUTS / parameter.shape[1])
        return float(self.state[parameter].setdefault("lr_factor", factor))

    def _update_kernels(self, kernels: list[Tensor], group: dict[str, Any]) -> None:
        lr, momentum, first = float(group["lr"]), group["momentum"], kernels[0]
        dtype = torch.promote_types(first.dtype, torch.float32)
        # The order of a matrix's columns does not matter, so they stay as they lie in memory.
        strides = first.stride()
        order = [0, *sorted(range(1, first.ndim), key=lambda axis: -strides[axis])]
        directions = first.new_empty((len(kernels), *first.permute(order).shape), dtype=dtype)
        for kernel, direction in zip(kernels, directions, strict=True):
            state, gradient = self.state[kernel], kernel.grad
            assert gradient is not None
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(kernel)
            velocity = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
            direction.copy_(gradient.lerp(velocity, momentum).permute(order))
        columns = first[0].numel()
        height = _block_height(len(first), columns, group["block_rows"])
        updates = orthogonalise(directions.view(-1, height, columns))
        # An orthogonal matrix's entries have an RMS of one over the root of its longer side.
        step_size = lr * ADAMW_RMS * math.sqrt(max(height, columns))
        for kernel, update in zip(kernels, updates.reshape(directions.shape), strict=True):
            kernel.mul_(1 - lr * group["weight_decay"])
            kernel.permute(order).sub_(update, alpha=step_size)

    def _update_with_adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """The state has AdamW's own keys, by which a resized head's moments are rescaled."""
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            # The fused kernel would want the step counts on a GPU, and needs dense rows.
            fused=all(p.is_cpu and p.is_floating_point() and p.ndim < 3 for p in parameters)
            or None,
            has_complex=any(parameter.is_complex() for parameter in parameters),
            amsgrad=False,
            beta1=group["momentum"],
            beta2=group["beta2"],
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
