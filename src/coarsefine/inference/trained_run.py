"""A finished run: its model, and what it has recorded of its data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coarsefine import models
from coarsefine.config.reading import ReadOptions
from coarsefine.config.training import TrainConfig
from coarsefine.data.batch import Batch
from coarsefine.data.entry import pair_entries
from coarsefine.data.intensity_range import unlike_training
from coarsefine.data.regions import Sample, samples_of
from coarsefine.data.rows import Rows, as_tensor, spaced_rows, subset, take
from coarsefine.data.structure import Columns
from coarsefine.errors import CoarsefineError, check_choice, warn
from coarsefine.grids.level import Grid, scaled
from coarsefine.grids.sliding import Growth
from coarsefine.io.description import Description
from coarsefine.io.preprocessing import Preprocessing
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.split import StoredSplit
from coarsefine.runtime.devices import choose_device, device_and_dtype, without_tf32
from coarsefine.runtime.torch_compat import map_leaves
from coarsefine.tasks.kinds import task_from
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.problem import rejection
from coarsefine.tasks.step import StepTask

CHECKED_SAMPLES, MOST_WARNINGS = 1024, 3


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
    growth: Growth | None = None
    """How far sliding windows may grow."""
    _odd_samples: list[str] = field(default_factory=list)

    @classmethod
    def open(
        cls,
        path: Path,
        make_model: Callable[[Any, Description], nn.Module] | None,
        device: str | None,
    ) -> "TrainedRun":
        """Load the run in the folder `path`.

        A run folder never imports code, so a user-supplied model needs `make_model`.
        """
        folder = RunFolder(path)
        summary, flags = folder.read_summary(), folder.read_config()
        data = Description.from_dict(summary["data"])
        data = replace(data, task=task_from(asdict(data.task), data.corruption))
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
        model = models.at_resolution(model, resolution := summary["resolution"])
        folder.load_weights(model)
        if resolution is not None and resolution["tile"] is not None:
            data = _with_patch(data, tuple(resolution["tile"]))
        loss = summary.get("loss") or ("cross-entropy" if data.task.labelled else None)
        config = TrainConfig(task=data.task.name, ignore_index=data.task.ignored, loss=loss)
        where = choose_device(device, torch.device("cpu"), dtype := device_and_dtype(model)[1])
        preprocessor = Preprocessor(config, where, dtype, data.standardiser(), bool(data.missing))
        names = ("size", "input_key", "target_key", "group")
        options = {name: flags[name] for name in names if name in flags}
        if data.corruption is not None:
            options["task"] = data.task_name
        reading = data.reading(ReadOptions(**options))
        batch_size = summary.get("evaluation_batch_size", summary["batch_size"])
        split = StoredSplit(folder)
        growth = summary["larger_windows"] and Growth(**summary["larger_windows"])
        return cls(model.to(where).eval(), data, reading, preprocessor, batch_size, split, growth)

    def with_missing_cells(self) -> "TrainedRun":
        """Return the run for files whose tags name missing cells, even if its own had none."""
        filling = replace(self.preprocessor, fills_missing=True)
        return replace(self, data=replace(self.data, missing=True), preprocessor=filling)

    def call(self, inputs: Any) -> Any:
        """Return the model's output on the CPU. A tuple or a dict has its several arguments."""
        if isinstance(inputs, str | PathLike):
            self.check_one_input()
        device, dtype = self.preprocessor.device, self.preprocessor.dtype

        def placed(x: Tensor) -> Tensor:
            is_image = x.dtype == torch.uint8 and x.ndim >= len(self.data.input_shape)
            return x.to(device, dtype if is_image or x.is_floating_point() else x.dtype)

        inputs = map_leaves(Tensor, placed, map_leaves(np.ndarray, as_tensor, inputs))
        is_sample = [getattr(x, "ndim", 0) == len(self.data.input_shape) for x in inputs]
        with torch.no_grad(), without_tf32(device):
            if isinstance(inputs, Mapping):
                output = self.model(**inputs)
            elif isinstance(inputs, tuple) and not all(is_sample):
                output = self.model(*inputs)
            else:
                output = self.model(inputs)
        return map_leaves(Tensor, Tensor.cpu, output)

    def check_one_input(self) -> None:
        if isinstance(self.data.task, StepTask):
            raise CoarsefineError(
                "The run was trained with a step of your own, so only your code knows what the "
                "model takes. In Python, call coarsefine.load's predictor on tensors."
            )
        if len(inputs := self.data.inputs or []) > 1:
            keys = ", ".join(repr(one["key"]) for one in inputs)
            raise CoarsefineError(
                f"The run was trained on the inputs {keys}, and is given only one. Call "
                "coarsefine.load's predictor on a tuple or a dict of them all, as in training."
            )

    @property
    def preprocessing(self) -> Preprocessing:
        return self.data.preprocessing(self.reading.size)

    def check_scale(self, samples: Iterable[tuple[str, Sample]]) -> None:
        """Warn of the first few named samples that are in other units than training's."""
        data, mean, std = self.data, self.data.input_mean, self.data.input_std
        if mean is None and (scale := data.task.expected_scale()):
            mean, std = ([value] * data.input_shape[0] for value in scale)
        for name, sample in samples:
            if mean is None or std is None or len(self._odd_samples) >= MOST_WARNINGS:
                return
            if sample.dtype.name == data.image_dtype == "uint8":  # Photographs have one scale.
                continue
            if how := unlike_training(sample, mean, std, data.input_range):
                self._odd_samples.append(name)
                warn(
                    f"{name} {how}, so its prediction may be wrong. Check that it is in the same "
                    "units and on the same intensity scale."
                )

    def check_rows(self, inputs: Rows) -> None:
        """Check the scale of the samples in an array, or of a spread of very many."""
        rows = spaced_rows(len(inputs), CHECKED_SAMPLES)
        names = (f"Sample {row}" for row in rows)
        self.check_scale(zip(names, samples_of(subset(inputs, rows)), strict=True))

    def predict(self, inputs: Rows | Columns) -> Iterator[Tensor]:
        """Yield each batch's outputs on the CPU, with any classes on axis 1."""
        if not isinstance(inputs, Columns):
            inputs = Columns((inputs,), pair_entries()[:1])
        count = len(inputs.values[0])
        for start in range(0, count, self.batch_size):
            rows = np.arange(start, min(count, start + self.batch_size))
            batch = Batch(tuple(as_tensor(take(x, rows)) for x in inputs.values), inputs.entries)
            yield self.data.task.with_class_axis(self.outputs(batch).cpu(), batch)

    def outputs(self, stored: Batch) -> Tensor:
        """Return the model's main output, in float32 or better, for a batch of any dtype."""
        batch = self.preprocessor.inputs(stored).map_inputs(Tensor.contiguous)
        try:
            with torch.no_grad(), without_tf32(batch.inputs.device):
                output = main_output(batch.call(self.model))
        except Exception as error:
            raise rejection(batch, error) from error
        return output.to(torch.promote_types(output.dtype, torch.float32))


def _with_patch(data: Description, patch: Grid) -> Description:
    """Return the description of the same data, cut into patches of another size."""
    dims, (channels, *grid) = len(patch), data.input_shape
    target_grid = scaled(patch, tuple(grid), tuple(data.target_shape[-dims:]))
    inputs = data.inputs and [
        one if one["kind"] == "other" else one | {"shape": [*one["shape"][:-dims], *patch]}
        for one in data.inputs
    ]
    shapes = [channels, *patch], [*data.target_shape[:-dims], *target_grid]
    return replace(data, input_shape=shapes[0], target_shape=shapes[1], inputs=inputs)
