"""Dividing a model into the bottom, which suits any grid, and the top."""

from collections.abc import Collection, Mapping

from torch import nn

from coarsefine.errors import CoarsefineError, check_choice
from coarsefine.runtime.torch_compat import child_names
from coarsefine.surgery.state import tensors


def top_of(
    model: nn.Module, order: Mapping[str, bool], resized: Collection[str], first: str | None
) -> tuple[str, ...]:
    """Return the names of the tensors from the layer `first` on, in the order of their use.

    `order` says for each tensor whether it acts on a grid, and `resized` which change shape with
    the grid. By default the top starts at the first of those. With none, it is the layers after
    the grid has been pooled away, or else the last layer.
    """
    parameters = dict(model.named_parameters())
    if not parameters.keys() & order.keys():  # A scripted model's pass cannot be watched.
        order = {name: parameter.ndim > 2 for name, parameter in parameters.items()}
    names = list(order)
    weights = [name for name in names if name in parameters]
    if first is not None:
        start = _first_tensor_of(model, names, first)
    elif resized:
        start = next(name for name in names if name in resized)
    else:
        pooled = max((n + 1 for n, name in enumerate(weights) if order[name]), default=0)
        start = weights[min(pooled, len(weights) - 1)]
    # A layer goes whole. Tensors of the model itself belong to no layer, and go one by one.
    index = next(n for n, name in enumerate(names) if _layer(name) == _layer(start))
    layers = {_layer(name) for name in names[index:]} - {_layer(name) for name in names[:index]}
    top = tuple(name for name in tensors(model) if _layer(name) in layers)

    trains = any(name in top and parameters[name].requires_grad for name in weights)
    if not trains or set(weights) <= set(top):
        raise CoarsefineError(
            f"Splitting the model before {first or _layer(start)!r} leaves nothing to train "
            f"{'below' if trains else 'above'} the split. Name another layer as split, or "
            "use the method progressive."
        )
    return top


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name


def _first_tensor_of(model: nn.Module, names: list[str], first: str) -> str:
    """Return the name of the first tensor of the layer `first`.

    In a Sequential, a layer without weights, such as a flatten, stands for what follows it.
    """
    check_choice("split", first, [name for name, _ in model.named_modules() if name])
    path, _, own = first.rpartition(".")
    parent = model.get_submodule(path)
    candidates = [own]
    if isinstance(parent, nn.Sequential):
        siblings = child_names(parent)
        candidates = siblings[siblings.index(own) :]
    prefixes = tuple(f"{path}.{name}.".lstrip(".") for name in candidates)
    if found := next((name for name in names if name.startswith(prefixes)), None):
        return found
    raise CoarsefineError(f"The layer {first!r} has no weights. Name one that has as split.")
