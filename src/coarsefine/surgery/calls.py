"""Watches what a user's loss or step calls, and which parameters its result depends on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from coarsefine.surgery.weights import sign_of_training


class Call(NamedTuple):
    module: nn.Module
    arguments: Any
    output: Any


@contextmanager
def outermost_calls(model: nn.Module) -> Iterator[list[Call]]:
    """Yield a list of the calls that reach the model, or any part of it, from outside."""
    calls: list[Call] = []
    running: list[nn.Module] = []

    def after(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        running.pop()
        if not running:
            calls.append(Call(module, (args, kwargs), output))

    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, _: running.append(m))
                )
                hooks.enter_context(module.register_forward_hook(after, with_kwargs=True))
        yield calls


class Outside(NamedTuple):
    """What a loss depends on beside the model."""

    parameters: list[Tensor]
    has_pretrained_module: bool


def parameters_outside(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Outside:
    """Return the tensors beside the model's that a loss gives a gradient, in a fixed order.

    A module in eval mode counts as frozen. The loss is computed twice, to tell parameters from
    tensors that it makes anew each time.
    """
    called: dict[nn.Module, None] = {}
    with register_module_forward_pre_hook(lambda m, _: called.setdefault(m)), torch.enable_grad():
        first = _leaves_of(compute_loss())
        known = set(model.parameters())
        known |= {p for module in called if not module.training for p in module.parameters()}
        found = [leaf for leaf in first if leaf not in known]
        again = set(_leaves_of(compute_loss())) if found else set()
    learning = [leaf for leaf in found if leaf in again]
    owners = (m for m in called if set(m.parameters()) <= set(learning) and list(m.children()))
    return Outside(learning, bool(learning) and any(map(sign_of_training, owners)))


def _leaves_of(loss: Tensor) -> list[Tensor]:
    nodes, seen, leaves = [loss.grad_fn], {None, loss.grad_fn}, []
    while nodes:
        if (node := nodes.pop()) is None:
            continue
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            leaves.append(leaf)
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return leaves
