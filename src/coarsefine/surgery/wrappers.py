"""The wrappers of `torch.compile` and `DataParallel`, which add prefixes to a model's names."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

from coarsefine.runtime.torch_compat import COMPILED_CHILD, child_dict

PARALLEL_CHILD = "module"


def without_wrapper(module: nn.Module) -> nn.Module:
    """Return the module inside any number of wrappers. Its own children may still be wrapped."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return without_wrapper(module.module)
    children = child_dict(module)
    return without_wrapper(children[COMPILED_CHILD]) if COMPILED_CHILD in children else module


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model with no wrapper around it or any of its parts. They are put back on exit."""
    plain = without_wrapper(model)
    wrapped = [
        (children, name, child)
        for children in map(child_dict, plain.modules())
        for name, child in children.items()
        if child is not None and without_wrapper(child) is not child
    ]
    try:
        for children, name, child in wrapped:
            children[name] = without_wrapper(child)
        yield plain
    finally:
        for children, name, child in wrapped:
            children[name] = child


def matching_names(names: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Map each name to the one in `own` that differs only by wrappers, or else to itself."""

    def bare(name: str) -> tuple[str, ...]:
        parts = str(name).split(".")
        return tuple(part for part in parts if part not in (COMPILED_CHILD, PARALLEL_CHILD))

    # Of a wrapper and the module inside it, the outer one comes first.
    by_bare = {bare(name): name for name in reversed(list(own))}
    return {name: name if name in own else by_bare.get(bare(name), name) for name in names}
