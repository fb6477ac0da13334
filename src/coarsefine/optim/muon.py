"""Muon (Jordan et al., 2024) for a whole convolutional network."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from coarsefine.errors import CoarsefineError, check_integer, check_not_negative
from coarsefine.runtime.devices import has_graphs
from coarsefine.runtime.torch_compat import foreach_lerp, foreach_lerp_, foreach_mul_

STEPS = 4
COEFFICIENTS = 3.4445, -4.775, 2.0315
"""One Newton-Schulz step takes each singular value s to a s + b s³ + c s⁵."""
ADAMW_RMS = 0.2
"""The typical size of AdamW's update of one weight, in units of the learning rate."""
FEWEST_ROWS = 32
"""A linear layer with fewer outputs is taken for the model's last, and is left to AdamW."""
USUAL_INPUTS = 128
"""AdamW moves an output in proportion to its inputs, so a wider layer gets a lower rate."""
MOST_PADDING = 2**20
"""On an accelerator, kernels of one shape join those of another if that adds up to so many zeros.
They cost about a billion multiplications, in place of 25 launches. An update then takes 49
launches for a ResNet with 7 kernels, and 65 for a UNet with 15."""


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


def _can_fuse(parameter: Tensor) -> bool:
    """The fused AdamW needs a gradient and moments that lie in memory as the parameter does."""
    return parameter.is_floating_point() and parameter.ndim < 3


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and has_graphs(value.device)


def _block_height(rows: int, columns: int, most: int | None) -> int:
    """Return the most rows, up to `most`, that divide a large matrix into equal blocks."""
    if most is None or min(rows, columns) <= most:
        return rows
    return next((height for height in range(most, most // 4, -1) if rows % height == 0), rows)


class _Stack(NamedTuple):
    """Kernels that go through the Newton-Schulz steps together, as matrices of one shape.

    A smaller matrix is padded with zeros, which stay zero and change nothing else.
    """

    kernels: list[Tensor]
    shape: tuple[int, int, int]
    """The number of matrices, and their rows and columns."""

    @classmethod
    def of(cls, alike: list[Tensor], block_rows: int | None) -> "_Stack":
        count, rows, columns = _matrices(alike[0], block_rows)
        return cls(alike, (len(alike) * count, rows, columns))

    def joined(self, other: "_Stack") -> "_Stack | None":
        """Return one stack for both, if that is likely to be faster than two."""
        (count, *edges), (more, *others) = self.shape, other.shape
        shape = count + more, max(edges[0], others[0]), max(edges[1], others[1])
        padding = math.prod(shape) - math.prod(self.shape) - math.prod(other.shape)
        a, b = self.kernels[0], other.kernels[0]
        if a.is_cpu or (a.device, a.dtype) != (b.device, b.dtype) or padding > MOST_PADDING:
            return None
        return _Stack(self.kernels + other.kernels, shape)


def _matrices(kernel: Tensor, block_rows: int | None) -> tuple[int, int, int]:
    """Return the number of a kernel's blocks, and the rows and columns of each."""
    rows = kernel.shape[0]
    height = _block_height(rows, columns := kernel.numel() // rows, block_rows)
    return rows // height, height, columns


def _stacks(groups: Iterable[list[Tensor]], block_rows: int | None) -> list[_Stack]:
    """Return as few stacks as pay, for `groups` of kernels that each have one shape."""
    stacks: list[_Stack] = []
    singles = (_Stack.of(alike, block_rows) for alike in groups)
    for stack in sorted(singles, key=lambda one: one.shape[1] * one.shape[2]):
        joined = stacks[-1].joined(stack) if stacks else None
        stacks[len(stacks) - bool(joined) :] = [joined or stack]
    return stacks


def _parts(matrices: Tensor, kernels: list[Tensor], block_rows: int | None) -> Iterator[Tensor]:
    """Yield each kernel's part of a stack, as a view of shape (blocks, rows, *kernel.shape[1:])."""
    start = 0
    for kernel in kernels:
        count, rows, columns = _matrices(kernel, block_rows)
        # The order of a matrix's columns does not matter, so they stay as they lie in memory.
        axes = sorted(range(1, kernel.ndim), key=kernel.stride, reverse=True)
        part = matrices[start : start + count, :rows, :columns]
        part = part.unflatten(2, [kernel.shape[axis] for axis in axes])
        yield part.movedim(list(range(2, part.ndim)), [axis + 1 for axis in axes])
        start += count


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
            kernels: dict[object, list[Tensor]] = defaultdict(list)
            others: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter.grad.is_sparse:
                    raise CoarsefineError("Muon takes no sparse gradients. Set sparse=False.")
                if is_matrix(parameter):
                    kernels[parameter.shape, parameter.dtype, parameter.device].append(parameter)
                else:
                    is_apart = not (parameter.is_cpu or _can_fuse(parameter))
                    others[self._lr_factor(parameter), is_apart].append(parameter)
            # A graph needs the learning rate on the device. Any other tensor is read at once.
            lr = group["lr"] if _is_on_device(group["lr"]) else float(group["lr"])
            for stack in _stacks(kernels.values(), group["block_rows"]):
                self._update_kernels(stack, group | {"lr": lr})
            for (factor, _), alike in others.items():
                self._update_with_adamw(alike, group | {"lr": lr if factor == 1 else factor * lr})
        return loss

    def _lr_factor(self, parameter: Tensor) -> float:
        """Return the factor on AdamW's learning rate, which is below 1 for a wide linear layer.

        The first one is kept, since resizing a layer already rescales its moments to suit.
        """
        if parameter.ndim != 2:
            return 1.0
        factor = min(1.0, USUAL_INPUTS / parameter.shape[1])
        return float(self.state[parameter].setdefault("lr_factor", factor))

    def _update_kernels(self, stack: _Stack, group: dict[str, Any]) -> None:
        lr, momentum, kernels = group["lr"], group["momentum"], stack.kernels
        for kernel in kernels:
            if "momentum_buffer" not in self.state[kernel]:
                self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)
        velocities = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
        gradients = [kernel.grad for kernel in kernels]
        foreach_lerp_(velocities, gradients, 1 - momentum)
        dtype = torch.promote_types(kernels[0].dtype, torch.float32)
        matrices = kernels[0].new_zeros(stack.shape, dtype=dtype)
        parts = _parts(matrices, kernels, group["block_rows"])
        for part, direction in zip(
            parts, foreach_lerp(gradients, velocities, momentum), strict=True
        ):
            part.copy_(direction.view_as(part))
        updates = _parts(orthogonalise(matrices), kernels, group["block_rows"])
        foreach_mul_(kernels, 1 - lr * group["weight_decay"])
        for kernel, update in zip(kernels, updates, strict=True):
            # An orthogonal matrix's entries have an RMS of one over the root of its longer side.
            root = math.sqrt(max(update.shape[1], kernel.numel() // kernel.shape[0]))
            if isinstance(lr, Tensor):
                kernel.view_as(update).addcmul_(update, lr, value=-ADAMW_RMS * root)
            else:
                kernel.view_as(update).sub_(update, alpha=lr * ADAMW_RMS * root)

    def _update_with_adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """The state has AdamW's own keys, by which a resized head's moments are rescaled."""
        states = [self.state[parameter] for parameter in parameters]
        counts_on_device = all(has_graphs(parameter.device) for parameter in parameters)
        for parameter, state in zip(parameters, states, strict=True):
            home = parameter.device if counts_on_device else "cpu"
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=home)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
            state["step"] = state["step"].to(home)  # A stored count comes back on the CPU.
        has_fused = counts_on_device or all(parameter.is_cpu for parameter in parameters)
        adamw(
            parameters,
            [parameter.grad for parameter in parameters if parameter.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=(has_fused and all(map(_can_fuse, parameters))) or None,
            capturable=counts_on_device,
            has_complex=any(parameter.is_complex() for parameter in parameters),
            amsgrad=False,
            beta1=group["momentum"],
            beta2=group["beta2"],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
