"""Watches what a user's loss or step calls, and which parameters its result depends on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from coarsefine.surgery.state import values_preserved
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
    """What a loss or a step uses, beside the parameters of the model that it trains."""

    learning: list[Tensor]
    """The tensors outside the model that get a gradient, in a fixed order."""
    others: list[Tensor]
    """The parameters that get none, such as a teacher's, and the buffers outside the model."""
    has_pretrained_module: bool
    """Whether a pretrained network is among what learns."""


def tensors_outside(
    model: nn.Module, compute_loss: Callable[[], Tensor], caller: object
) -> Outside:
    """Watch `compute_loss`, which calls the loss or step `caller`, and undo what it changes.

    A module in eval mode counts as frozen. The loss is computed twice, to tell parameters from
    tensors that it makes anew each time.
    """
    called: dict[nn.Module, None] = {}
    inside = set(model.modules())
    with ExitStack() as undo:

        def note(module: nn.Module, _: object = None) -> None:
            new = [one for one in module.modules() if one not in called and one not in inside]
            called.update(dict.fromkeys(new))
            own = (x for one in new for x in (*one.parameters(False), *one.buffers(False)))
            undo.enter_context(values_preserved(own))

        if isinstance(caller, nn.Module):
            note(caller)
        with register_module_forward_pre_hook(note), torch.enable_grad():
            first, again = _leaves_of(compute_loss()), set(_leaves_of(compute_loss()))
    frozen = {p for module in called if not module.training for p in module.parameters(False)}
    known = frozen | set(model.parameters())
    learning = [leaf for leaf in first if leaf in again and leaf not in known]
    used = [x for module in called for x in (*module.parameters(False), *module.buffers(False))]
    moving = again - frozen
    others = [x for x in dict.fromkeys([*model.parameters(), *used]) if x not in moving]
    owners = (m for m in called if list(m.children()) and set(m.parameters()) <= set(learning))
    return Outside(learning, others, bool(learning) and any(map(sign_of_training, owners)))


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
