"""A model's forward pass as a list of operations, by torch.fx.

A module that fx would get wrong stays one operation, so only the code around it must be traceable.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.errors import describe
from coarsefine.runtime.seeds import generator_states, generators_preserved
from coarsefine.runtime.torch_compat import buffer_dict, has_hooks, saved_tensor_hooks

PREFIX = "model."


class Root(nn.Module):
    """A wrapper that passes the model a batch's inputs. fx attaches its constants here instead."""

    def __init__(self, model: nn.Module, entries: tuple[Entry, ...]) -> None:
        super().__init__()
        self.model, self._entries = model, entries

    def forward(self, inputs: Tensor, further: Any) -> Any:
        tensors = inputs, *(further[n] for n in range(len(self._entries) - 1))
        return Batch(tensors, self._entries).call(self.model)


@dataclass(frozen=True)
class Trace:
    root: Root
    graph: fx.Graph
    names: dict[fx.Node, list[str]]
    """What a user may call each operation: the modules that end with it, the outermost first,
    and then its own name after that of the module in whose code it stands."""
    opaque: dict[type, str]
    """The classes that were left in one piece, and why."""


def trace(model: nn.Module, entries: tuple[Entry, ...]) -> Trace:
    """Trace the model, starting again with each class that fails left as one operation."""
    root = Root(model, entries)
    opaque: dict[type, str] = {}
    with generators_preserved(), torch.enable_grad():
        while True:
            tracer = _Tracer(opaque)
            try:
                graph = tracer.trace(root)
                break
            except _Untraceable as failure:
                opaque[failure.kind] = failure.reason
    calls = Counter(path for path, _ in tracer.results)
    modules = dict(model.named_modules())
    names = {}
    for node in graph.nodes:
        owner = tracer.owners[node].removeprefix(PREFIX.rstrip(".")).lstrip(".")
        short = node.name.removeprefix("model_")
        names[node] = [f"{owner}/{short}" if owner or short in modules else short]
    for path, node in tracer.results:
        if calls[path] == 1 and path.startswith(PREFIX):
            names[node].insert(0, path.removeprefix(PREFIX))
    return Trace(root, graph, names, opaque)


class _Untraceable(BaseException):
    """Not an `Exception`, so that no `try` in the model's own code can swallow it."""

    def __init__(self, kind: type, reason: str) -> None:
        self.kind, self.reason = kind, reason


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, opaque: dict[type, str]) -> None:
        super().__init__()
        self._opaque = opaque
        self.results: list[tuple[str, fx.Node]] = []
        self.owners: dict[fx.Node, str] = {}
        self._callers: list[nn.Module] = []
        self._grad_modes = _grad_modes()

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        self._check_modes()
        node = super().create_node(*args, **kwargs)
        self.owners[node] = self.path_of_module(self._callers[-1]) if self._callers else ""
        return node

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in self._opaque or super().is_leaf_module(m, module_qualified_name)

    def call_module(
        self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        path = self.path_of_module(m)
        self._check_modes()
        if self.is_leaf_module(m, path):
            result = super().call_module(m, forward, args, kwargs)
        else:
            result = self._trace_inside(
                m, lambda: fx.Tracer.call_module(self, m, forward, args, kwargs)
            )
        if isinstance(result, fx.Proxy) and not any(result is given for given in args):
            self.results.append((path, result.node))
        return result

    def _check_modes(self) -> None:
        if _grad_modes() != self._grad_modes:
            why = "it uses no_grad, autocast, checkpointing or an autograd function of its own"
            raise _Untraceable(type(self._callers[-1]), why)

    def _trace_inside(self, m: nn.Module, call: Callable[[], Any]) -> Any:
        """Trace a module's forward, or raise `_Untraceable` if it has side effects.

        They would happen once, while tracing, and never when the graph runs.
        """
        if has_hooks(m):
            raise _Untraceable(type(m), "it has hooks")
        holders = vars(m), buffer_dict(m)
        before = [dict(holder) for holder in holders]
        generators = generator_states()
        self._callers.append(m)
        try:
            result = call()
        except Exception as error:
            raise _Untraceable(type(m), describe(error)) from error
        finally:
            self._callers.pop()
            changed = [
                name
                for holder, old in zip(holders, before, strict=True)
                for name in holder
                if name not in old or holder[name] is not old[name]
            ]
            for holder, old in zip(holders, before, strict=True):
                holder.clear()
                holder.update(old)
        if changed:
            raise _Untraceable(type(m), f"its forward sets self.{changed[0]}")
        if generator_states() != generators:
            raise _Untraceable(type(m), "its forward draws random numbers that no tensor shapes")
        return result


def _grad_modes() -> tuple[object, ...]:
    """Return the state that `with` blocks change and that a graph does not record."""
    autocasts = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return torch.is_grad_enabled(), autocasts, saved_tensor_hooks()
