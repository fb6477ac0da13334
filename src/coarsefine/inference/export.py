"""A run's model with its preprocessing inside, for use without coarsefine."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.errors import CoarsefineError, describe
from coarsefine.inference.trained_run import TrainedRun
from coarsefine.io.preprocessing import is_missing
from coarsefine.runtime.files import atomic_write
from coarsefine.tasks.outputs import main_output

SUFFIXES = (".pt2", ".onnx")


class WithPreprocessing(nn.Module):
    """Takes a batch of raw values as floats, and returns the model's main output."""

    def __init__(self, trained: TrainedRun) -> None:
        super().__init__()
        self.model, self._trained = trained.model, trained
        known = trained.data.inputs or [{"kind": "field", "key": None}]
        self._entries = tuple(Entry("input", one["kind"], one["key"]) for one in known)

    def forward(self, *given: Tensor) -> Tensor:
        """Several inputs come in the order of their tuple, or of their sorted keys."""
        trained, named = self._trained, dict(zip(_in_order(self._entries), given, strict=True))
        batch = Batch(tuple(named[entry] for entry in self._entries), self._entries)
        inputs = batch.inputs
        if (nodata := trained.data.missing_value) is not None:
            inputs = inputs.masked_fill(is_missing(inputs, nodata), math.nan)
        batch = batch.with_inputs(trained.preprocessing.scaled(inputs))
        # A standardiser caches its tensors, and those of a trace must not outlive it.
        preprocessor = replace(trained.preprocessor, standardiser=trained.data.standardiser())
        return main_output(preprocessor.inputs(batch).call(self.model))


def _in_order(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry.key or 0)


def _examples(trained: TrainedRun) -> dict[str, Tensor]:
    """Return a batch of two for each input, by its name, in the order that `forward` takes."""
    data = trained.data
    if len(data.inputs or []) < 2:
        return {"inputs": torch.ones(2, *data.input_shape, dtype=trained.preprocessor.dtype)}
    return {
        f"input_{one['key']}": torch.zeros(
            2, *one["shape"], dtype=getattr(torch, one["dtype"].removeprefix("torch."))
        )
        for one in sorted(data.inputs or [], key=lambda one: one["key"])
    }


def export(trained: TrainedRun, out: Path) -> None:
    """Write the model, which is on the CPU, for inputs of the training size and any batch size."""
    if (suffix := out.suffix.lower()) not in SUFFIXES:
        raise CoarsefineError(f"--out must end in {' or '.join(SUFFIXES)}.")
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise CoarsefineError("ONNX needs onnxscript. Run 'pip install onnxscript'.")
    examples, batch_size = _examples(trained), torch.export.Dim("batch", min=1)
    any_batch = [tuple({0: batch_size} for _ in examples)]
    content = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about torch's own code.
            module = WithPreprocessing(trained).eval()
            program = torch.export.export(module, (*examples.values(),), dynamic_shapes=any_batch)
            if suffix == ".pt2":
                torch.export.save(program, content)
            else:
                names: dict[str, Any] = {"input_names": [*examples], "output_names": ["outputs"]}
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
