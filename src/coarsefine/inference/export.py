"""A run's model with its preprocessing inside, for use without coarsefine."""

import io
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.errors import CoarsefineError, describe
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.io.missing import NEAR_FLOAT_LIMIT
from coarsefine.runtime.files import atomic_write
from coarsefine.tasks.outputs import main_output

SUFFIXES = (".pt2", ".onnx")


class WithPreprocessing(nn.Module):
    """Takes a batch of raw values as floats, and returns the model's main output."""

    mean: Tensor
    std: Tensor

    def __init__(self, trained: TrainedRun) -> None:
        super().__init__()
        data, dtype = trained.data, trained.preprocessor.dtype
        self.model, self._own_scale, self._nodata = (
            trained.model,
            data.own_scale,
            data.missing_value,
        )
        shape = (-1, *[1] * (len(data.input_shape) - 1))
        self.register_buffer("mean", torch.tensor(data.input_mean or [0], dtype=dtype).view(shape))
        self.register_buffer("std", torch.tensor(data.input_std or [1], dtype=dtype).view(shape))

    def forward(self, inputs: Tensor) -> Tensor:
        known = torch.ones_like(inputs, dtype=torch.bool)
        if self._nodata is not None:
            is_extreme = abs(self._nodata) > NEAR_FLOAT_LIMIT
            marked = inputs.abs() > NEAR_FLOAT_LIMIT if is_extreme else inputs == self._nodata
            known = ~(inputs.isnan() | marked)
            inputs = torch.where(known, inputs, 0)
        if self._own_scale:
            axes = list(range(2, inputs.ndim))
            count = known.to(inputs.dtype).sum(axes, keepdim=True).clamp(min=1)
            inputs = torch.where(known, inputs - inputs.sum(axes, keepdim=True) / count, 0)
            std = (inputs.square().sum(axes, keepdim=True) / count).sqrt()
            inputs = inputs / torch.where(std > 0, std, 1)
        inputs = (inputs - self.mean) / self.std
        if self._nodata is not None:
            inputs = torch.where(known, inputs, 0)
        return main_output(self.model(inputs))


def export(trained: TrainedRun, out: Path) -> None:
    """Write the model, which is on the CPU, for inputs of the training size and any batch size."""
    if (suffix := out.suffix.lower()) not in SUFFIXES:
        raise CoarsefineError(f"--out must end in {' or '.join(SUFFIXES)}.")
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise CoarsefineError("ONNX needs onnxscript. Run 'pip install onnxscript'.")
    example = torch.ones(2, *trained.data.input_shape, dtype=trained.preprocessor.dtype)
    any_batch = [{0: torch.export.Dim("batch", min=1)}]
    content = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about torch's own code.
            module = WithPreprocessing(trained).eval()
            program = torch.export.export(module, (example,), dynamic_shapes=any_batch)
            if suffix == ".pt2":
                torch.export.save(program, content)
            else:
                names: dict[str, Any] = {"input_names": ["inputs"], "output_names": ["outputs"]}
                converted = torch.onnx.export(
                    program, dynamic_shapes=any_batch, verbose=False, **names
                )
                assert converted is not None
                content.write(converted.model_proto.SerializeToString())
    except Exception as error:
        raise CoarsefineError(
            f"torch cannot export this model: {describe(error)}. Its forward pass must not branch "
            "on values or fix the batch size. coarsefine.load works with any model."
        ) from error
    with atomic_write(out) as file:
        file.write(content.getbuffer())
