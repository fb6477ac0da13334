"""`coarsefine doctor`: checks this machine's device and ranks on generated data."""

import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.api.fit import fit
from coarsefine.cli.console import print_result, print_status
from coarsefine.cli.options import DoctorOptions, JsonOptions
from coarsefine.config.tuning import Tuning
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.executors.fast_path import FALLBACK
from coarsefine.executors.precision import Precision
from coarsefine.methods.progressive import Progressive
from coarsefine.models.resnet import ResNet, layer_sizes
from coarsefine.runtime.clock import now
from coarsefine.runtime.devices import choose_device, device_name, has_graphs, has_tf32, synchronise
from coarsefine.runtime.distributed import world
from coarsefine.runtime.files import to_json
from coarsefine.version import __version__

EXACT = Tuning(mixed_precision=False, graphs=False, compile=False, layout="channels-first")
STEPS, TIMED_STEPS = 12, 8
FULL_ERROR, ROUNDED_ERROR = 1e-3, 0.05
"""How far the weights may differ from those of the CPU, as a share of how far they have moved."""
FACTORS, BATCH_SIZE = (4, 2, 1), 32


class _StopError(Exception):
    pass


def run(options: DoctorOptions, output: JsonOptions) -> None:
    device, ranks = choose_device(options.device, torch.device("cpu")), world().size
    print_status(f"Checking {device_name(device)} with torch {torch.__version__}, ranks: {ranks}")
    with warnings.catch_warnings(action="ignore"):
        expected = _change("cpu", replace(EXACT, data_parallel=False))
        checks = {name: _outcome(*how, expected) for name, how in _checks(device).items()}
        throughput = _throughput(device, options.edge)
    found = {
        "device": device_name(device),
        "ranks": ranks,
        "versions": {"coarsefine": __version__, "torch": str(torch.__version__)},
        "checks": checks,
        "throughput": throughput,
    }
    print_result(to_json(found, indent=2) if output.json else _text(checks, throughput))
    if failed := [name for name, check in checks.items() if check["status"] == "failed"]:
        raise CoarsefineError(
            f"These checks failed: {', '.join(failed)}. Turn them off with --no-mixed-precision "
            "or --no-graphs, or try another torch or driver."
        )


def _checks(device: torch.device) -> dict[str, tuple[Callable[[], Tensor] | None, float]]:
    """Return each check's training, or None if the device lacks that, and its tolerance."""
    precision = Precision(device, allowed=True, allow_float16=True)
    precision.use_bfloat16(True)
    autocast = partial(_change, device, replace(EXACT, mixed_precision=True))
    graphed = partial(_change, device, replace(EXACT, graphs=True))
    channels_last = partial(_change, device, replace(EXACT, layout="channels-last"))
    return {
        "float32": (partial(_change, device, EXACT), FULL_ERROR),
        "channels-last": (channels_last, FULL_ERROR),
        "TF32": (partial(_change_in_tf32, device) if has_tf32(device) else None, ROUNDED_ERROR),
        # float16 skips steps until it has found its scale.
        precision.name or "16 bits": (
            autocast if precision.dtype else None,
            ROUNDED_ERROR if precision.can_use_bfloat16 else 0.5,
        ),
        "graphs": (graphed if has_graphs(device) else None, FULL_ERROR),
        "resume": (partial(_resumed_change, device), FULL_ERROR),
    }


def _outcome(train: Callable[[], Tensor] | None, most: float, expected: Tensor) -> dict[str, Any]:
    if train is None:
        return {"status": "absent", "detail": "This device does not have it."}
    try:
        error = float((train() - expected).norm() / expected.norm())
    except Exception as failure:
        return {"status": "failed", "detail": describe(failure)}
    detail = f"The weights differ from one CPU's by {error:.1e} of their change."
    return {"status": "ok" if error <= most else "failed", "error": error, "detail": detail}


def _model() -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.Tanh(), nn.Conv2d(16, 16, 3, 1, 1)
    return nn.Sequential(
        *layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    )


def _images(count: int, edge: int) -> tuple[Tensor, Tensor]:
    labels, generator = torch.arange(count) % 4, torch.Generator().manual_seed(0)
    return torch.randn(count, 3, edge, edge, generator=generator) + labels.view(-1, 1, 1, 1), labels


def _change(device: Any, tuning: Tuning, model: nn.Module | None = None, **options: Any) -> Tensor:
    """Train on two levels with SGD, and return how the weights have changed."""

    def refuse_fall_back(event: dict[str, Any]) -> None:
        for text in (event.get("text", ""), *event.get("warnings", ())):
            if FALLBACK in text or "after all" in text:
                raise CoarsefineError(text)

    model, size = model or _model(), max(16, 2 * world().size)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    options = {"callbacks": [refuse_fall_back], "method": Progressive([2]), **options}
    options |= {"optimizer": torch.optim.SGD, "lr": 0.1, "batch_size": size, "steps": STEPS}
    fit(model, _images(4 * size, 32), device=device, tuning=tuning, progress=False, **options)
    return torch.cat([p.detach().flatten() for p in model.parameters()]) - before


def _change_in_tf32(device: torch.device) -> Tensor:
    class InTF32(nn.Sequential):
        def forward(self, inputs: Tensor) -> Any:
            with torch.autocast(device.type, enabled=False):
                return super().forward(inputs)

    return _change(device, replace(EXACT, mixed_precision=True), InTF32(_model()))


def _resumed_change(device: torch.device) -> Tensor:
    def stop(event: dict[str, Any]) -> None:
        if event["event"] == "stage" and event["step"]:
            raise _StopError

    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"out": folder, "resume": True, "checkpoint_seconds": 0}
        with suppress(_StopError, CoarsefineError):  # The other ranks hear of it as an error.
            _change(device, EXACT, callbacks=[stop], **options)
        return _change(device, EXACT, **options)


def _throughput(device: torch.device, edge: int) -> list[dict[str, Any]]:
    """Time the built-in ResNet at each level, from one forward pass to the next."""
    size, found = BATCH_SIZE * world().size, []
    options: dict[str, Any] = {"method": "plain", "steps": TIMED_STEPS, "batch_size": size}
    times: list[float] = []

    def note_time(*_: object) -> None:
        if torch.is_grad_enabled():
            synchronise(device)
            times.append(now())

    for factor in FACTORS:
        model = ResNet(2, 3, [4], **layer_sizes((edge, edge)))
        model.register_forward_pre_hook(note_time)
        fit(model, _images(size, edge // factor), device=device, progress=False, **options)
        seconds = median(b - a for a, b in pairwise(times[2 - TIMED_STEPS :]))
        found.append({"grid": [edge // factor] * 2, "samples_per_second": size / seconds})
    return found


def _text(checks: dict[str, dict[str, Any]], throughput: list[dict[str, Any]]) -> str:
    lines = [f"{name:<15}{check['status']:<8}{check['detail']}" for name, check in checks.items()]
    lines.append(f"\nThe built-in ResNet, with {BATCH_SIZE} samples a rank and no graphs:")
    for level in throughput:
        lines.append(
            f"{format_shape(level['grid']):<15}{level['samples_per_second']:,.0f} samples/s"
        )
    return "\n".join(lines)
