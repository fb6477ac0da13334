"""Train and eval modes: which one each layer trains in, and restoring them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from coarsefine.runtime.torch_compat import Dropout, NormWithStatistics
from coarsefine.surgery.wrappers import unwrapped, without_wrapper

Modes = dict[nn.Module, bool]
"""Whether each module is in train mode, with parents before their children."""


def modes_of(model: nn.Module) -> Modes:
    return {module: module.training for module in model.modules()}


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    # Through `train`, which some layers override.
    for module, mode in modes.items():
        if module.training != mode:
            module.train(mode)
    # That may have reached a layer that has two parents, or have been ignored.
    for module, mode in modes.items():
        if module.training != mode:
            module.training = mode


@contextmanager
def modes_preserved(model: nn.Module) -> Iterator[None]:
    """Restore each module's train or eval mode on exit."""
    modes = modes_of(model)
    try:
        yield
    finally:
        set_modes(modes)


def enter_train_mode(model: nn.Module) -> None:
    """Put the model in train mode, apart from the layers that the user has frozen.

    A layer in eval mode counts as frozen, unless the whole network around it was merely loaded in
    eval mode. In such a network only the parts whose parameters are all frozen stay in eval mode.
    """
    with unwrapped(model) as plain:
        wanted = modes_of(plain)
        for network in plain.modules():
            is_network = network is plain or hasattr(type(network), "from_pretrained")
            if is_network and not isinstance(network, nn.Embedding) and _is_as_loaded(network):
                wanted |= dict.fromkeys(_trainable_parts(network), True)
    # The model's own `train` may freeze further layers.
    model.train()
    set_modes({m: m.training and wanted[without_wrapper(m)] for m in model.modules()})


def _is_as_loaded(network: nn.Module) -> bool:
    """Return whether a network is in eval mode, and what is in train mode is only new layers.

    A new head may hold anything. Elsewhere, batch norm or dropout in train mode is a choice.
    """
    if network.training:
        return False
    layers = [m for m in network.modules() if list(m.parameters(recurse=False))]
    if layers and layers[-1].training:
        return True
    kinds = NormWithStatistics, Dropout
    return not any(m.training and isinstance(m, kinds) for m in network.modules())


def _trainable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules outside of any part whose parameters are all frozen."""
    parameters = list(module.parameters())
    if not parameters or any(parameter.requires_grad for parameter in parameters):
        yield module
        for child in module.children():
            yield from _trainable_parts(child)
