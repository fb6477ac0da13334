"""`torch.compile` for one stage. Everything else in a run is eager.

Each grid needs a compilation of its own, so a model that the user has compiled would otherwise be
compiled again for every level that the probe tries, and for every evaluation.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.errors import describe, format_shape
from coarsefine.executors.replica import Replica, Term
from coarsefine.runtime.seeds import generators_preserved, reseed
from coarsefine.runtime.torch_compat import is_compiled, recompile_limit
from coarsefine.surgery.state import state_preserved

LEAST_GAIN = 0.03
MOST_GRAPHS = 64
ROUNDING, HALF_ROUNDING, NEGLIGIBLE = 0.1, 0.7, 0.1
"""How far a tensor's gradient may differ, as a share of its norm plus a little of the whole one."""

Forward = Callable[..., Any]


def eager() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager")


@contextmanager
def using_compiled(replica: Replica, forward: Forward | None) -> Iterator[None]:
    """Send training passes through `forward`. The model itself is not changed."""
    replica.compiled = forward
    try:
        yield
    finally:
        replica.compiled = None


def try_compiling(replica: Replica, term: Term, keep: bool) -> tuple[Forward | None, str]:
    """Compile the pass `term`. Return it if it works and is faster or we `keep` it, and say why."""

    def seconds(forward: Forward | None) -> float:
        with state_preserved(replica.model), using_compiled(replica, forward):
            return replica.time_gradient([term])

    where = format_shape(term.level.shape)
    try:
        # The warnings are about torch's own code.
        with warnings.catch_warnings(action="ignore"), recompile_limit(MOST_GRAPHS):
            compiled = _compile(replica.model)
            compiling = seconds(compiled)
            rounding = HALF_ROUNDING if replica.uses_16_bits(term.level) else ROUNDING
            is_right = gives_same_gradient(
                replica, term, using_compiled(replica, compiled), rounding
            )
        if not is_right:
            return None, f"Compiling at {where} gave other gradients. Going on without."
        pairs = [(seconds(None), seconds(compiled)) for _ in range(3)]
    except Exception as error:
        return None, f"Compiling at {where} failed with {describe(error)}. Going on without."
    before, after = map(min, zip(*pairs, strict=True))
    text = (
        f"Compiling at {where} took {compiling:.0f} s, and a step went from {1000 * before:.1f} to "
        f"{1000 * after:.1f} ms."
    )
    if keep or after < (1 - LEAST_GAIN) * before:
        return compiled, text
    return None, f"{text} Going on without."


def gives_same_gradient(
    replica: Replica, term: Term, fast: AbstractContextManager[None], rounding: float
) -> bool:
    """Return whether a pass within `fast` has the eager gradient, but for rounding and dropout."""

    def gradients(way: AbstractContextManager[None], seed: int) -> list[Tensor]:
        reseed(seed)
        with state_preserved(replica.model), way:
            replica.gradient([term._replace(batch=term.batch.clone())])
            return [torch.zeros(()) if p.grad is None else p.grad.clone() for p in replica.trained]

    with generators_preserved():
        eager, redrawn = gradients(nullcontext(), 0), gradients(nullcontext(), 1)
        ours = gradients(fast, 0)
    whole = torch.stack([gradient.norm().cpu() for gradient in eager]).norm()
    # float16 may overflow in either, until its scale has been found.
    return not whole.isfinite() or all(
        (c - a).norm() <= 3 * (b - a).norm() + rounding * (a.norm() + NEGLIGIBLE * whole)
        for a, b, c in zip(eager, redrawn, ours, strict=True)
    )


def _compile(model: nn.Module) -> Forward:
    """Compile for the first batch's shape. A loader's short batch is not worth compiling again."""
    compiled = model if is_compiled(model) else torch.compile(model, dynamic=False)
    first_shape = None

    def forward(*args: Tensor, **kwargs: Tensor) -> Any:
        nonlocal first_shape
        shape = [inputs.shape for inputs in (*args, *kwargs.values())]
        first_shape = first_shape or shape
        if shape != first_shape:
            return model(*args, **kwargs)
        with torch.compiler.set_stance("default"):
            return compiled(*args, **kwargs)

    return forward
