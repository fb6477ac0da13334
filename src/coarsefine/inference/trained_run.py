"""A finished run: its model, and what it has recorded of its data."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coarsefine import models
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import TrainConfig
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.batch import Batch, pair_entries
from coarsefine.data.intensity_range import unlike_training
from coarsefine.data.regions import Sample, samples_of
from coarsefine.data.rows import Array, Rows, as_tensor, spaced_rows, subset
from coarsefine.data.structure import Columns
from coarsefine.errors import CoarsefineError, check_choice, format_shape, warn
from coarsefine.grids.filters import mirrored
from coarsefine.grids.windows import box
from coarsefine.io.description import Description
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.split import StoredSplit
from coarsefine.runtime.devices import choose_device, device_and_dtype, without_tf32
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.problem import rejection

CHECKED_SAMPLES = 64


@dataclass(frozen=True)
class TrainedRun:
    """A finished run's model, with what is needed to prepare data as it was in training."""

    model: nn.Module
    data: Description
    reading: ReadOptions
    """How the training data was read."""
    preprocessor: Preprocessor
    batch_size: int
    split: StoredSplit

    @classmethod
    def open(
        cls,
        path: Path,
        make_model: Callable[[Any, Description], nn.Module] | None,
        device: str | None,
    ) -> "TrainedRun":
        """Load the run in the folder `path`.

        A run folder never imports code, so a user's own model needs `make_model`.
        """
        folder = RunFolder(path)
        summary, flags = folder.read_summary(), folder.read_config()
        data = Description.from_dict(summary["data"])
        design = summary["model"]
        if make_model is not None:
            model = models.in_target_units(make_model(flags.get("model_options", {}), data), data)
        elif "options" in design:
            check_choice("The run's model", design["name"], models.MODELS)
            model = models.build(**design)
        else:
            named = design["name"] if ":" in design["name"] else "module:callable"
            raise CoarsefineError(
                f"{path} was trained with your own model, {design['name']}, and opening a run "
                f"never imports code by itself. Name it with --model {named}, or in Python pass "
                "an instance as model."
            )
        folder.load_weights(model)
        loss = summary.get("loss") or ("cross-entropy" if data.task.labelled else None)
        config = TrainConfig(task=data.task.name, ignore_index=data.task.ignored, loss=loss)
        where = choose_device(device, torch.device("cpu"), dtype := device_and_dtype(model)[1])
        preprocessor = Preprocessor(
            config, where, dtype, data.corruption, data.standardiser(), bool(data.missing)
        )
        kept = ("size", "input_key", "target_key", "group")
        options = {name: flags[name] for name in kept if name in flags}
        if data.corruption is not None:
            options["task"] = data.corruption.kind
        reading = data.reading(ReadOptions(**options))
        batch_size = summary.get("evaluation_batch_size", summary["batch_size"])
        split = StoredSplit(folder, summary["data"])
        return cls(model.to(where).eval(), data, reading, preprocessor, batch_size, split)

    def with_missing_cells(self) -> "TrainedRun":
        """Return the run for files whose tags name missing cells, even if its own had none."""
        filling = replace(self.preprocessor, fills_missing=True)
        return replace(self, data=replace(self.data, missing=True), preprocessor=filling)

    def check_one_input(self) -> None:
        if len(inputs := self.data.inputs or []) > 1:
            keys = ", ".join(repr(one["key"]) for one in inputs)
            raise CoarsefineError(
                f"The run was trained on the inputs {keys}, and is given only one. Call "
                "coarsefine.load's predictor on a tuple or a dict of them all, as in training."
            )

    def check_scale(self, samples: Iterable[tuple[str, Sample]]) -> None:
        """Warn of the first of these named samples that is in other units than training's."""
        data = self.data
        if data.input_mean is None or data.input_std is None or data.image_dtype == "uint8":
            return
        for name, sample in samples:
            if how := unlike_training(sample, data.input_mean, data.input_std, data.input_range):
                warn(
                    f"{name} {how}, so its prediction may be wrong. Check that it is in the same "
                    "units and on the same intensity scale."
                )
                return

    def check_rows(self, inputs: Rows) -> None:
        """Check the scale of a spread of the samples in an array."""
        rows = spaced_rows(len(inputs), CHECKED_SAMPLES)
        names = (f"Sample {row}" for row in rows)
        self.check_scale(zip(names, samples_of(subset(inputs, rows)), strict=True))

    def predict(self, inputs: Rows | Columns) -> Iterator[Tensor]:
        """Yield each batch's outputs, with any classes on axis 1."""
        if not isinstance(inputs, Columns):
            inputs = Columns((inputs,), pair_entries()[:1])
        samples = ArraySamples((*inputs.values, np.zeros(len(inputs.values[0]))))
        samples.set_entries((*inputs.entries, pair_entries()[1]))
        for stored in samples.ordered(self.batch_size):
            batch = self.preprocessor.inputs(stored).map_inputs(Tensor.contiguous)
            x = batch.inputs
            try:
                with torch.no_grad(), without_tf32(x.device):
                    output = main_output(batch.call(self.model)).cpu()
                    output = output if output.is_complex() else output.float()
            except Exception as error:
                raise rejection(batch, error) from error
            kind = self.data.task.kind
            if kind == "classify":
                yield output.reshape(len(x), -1)
            elif kind == "segment":
                yield output[:, None] if output.ndim < x.ndim else output
            else:
                yield output

    def restore(self, cells: Array) -> Tensor:
        """Return the model's output for one sample or tile.

        For a model that takes only some sizes, the input is padded to one by reflection.
        """
        batch = self.preprocessor.inputs(Batch.of_inputs(as_tensor(np.array(cells))[None]))
        x = batch.inputs
        grid, trained = x.shape[2:], self.data.input_shape[1:]
        scale = [t // g for t, g in zip(self.data.target_shape[1:], trained, strict=True)]
        failure: Exception | None = None
        for multiples in ([1] * len(grid), [32] * len(grid), trained):
            padded = x
            for axis, (edge, multiple) in enumerate(zip(grid, multiples, strict=True), 2):
                padded = mirrored(padded, axis, 0, -edge % multiple)
            try:
                with torch.no_grad(), without_tf32(x.device):
                    y = main_output(self.model(padded.contiguous()))[0]
                if list(y.shape[1:]) != np.multiply(padded.shape[2:], scale).tolist():
                    raise ValueError(f"its output is {format_shape(y.shape)}")
            except Exception as error:
                failure = failure or error
                continue
            y = y[box([0] * len(grid), np.multiply(grid, scale).tolist())]
            return y.to("cpu", torch.promote_types(y.dtype, torch.float32))
        assert failure is not None
        raise rejection(batch, failure) from failure
