"""Using a finished run: its quality on other data, and its predictions."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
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
from coarsefine.data.patches import PatchSamples
from coarsefine.data.regions import Sample, samples_of
from coarsefine.data.rows import Array, Rows, as_tensor, spaced_rows, subset
from coarsefine.data.samples import Samples
from coarsefine.data.sources import open_samples
from coarsefine.data.store import Store
from coarsefine.data.structure import Columns
from coarsefine.errors import CoarsefineError, check_choice, format_shape, warn
from coarsefine.grids.filters import mirrored
from coarsefine.grids.windows import box
from coarsefine.io.catalogue import Split
from coarsefine.io.description import Description
from coarsefine.io.folders.masks import are_colours
from coarsefine.io.labels import (
    binarised,
    ignore_padding,
    is_black_and_white,
    labels_of,
    relabelled,
    renumbered,
)
from coarsefine.io.loading import open_splitter
from coarsefine.io.splits import Splitter
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.split import StoredSplit
from coarsefine.runtime.devices import choose_device, device_and_dtype, without_tf32
from coarsefine.tasks.outputs import main_output
from coarsefine.tasks.preprocessing import Preprocessor
from coarsefine.tasks.problem import check_problem, rejection
from coarsefine.tasks.restoration.pairs import for_scoring
from coarsefine.training.evaluation import score, score_cases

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

    def evaluate(self, path: Path, options: ReadOptions, split: str | None) -> dict[str, Any]:
        """Score the model on a data set. Return what `coarsefine evaluate --json` prints."""
        self.check_one_input()
        splitter = open_splitter(path, options, Store(), self.data)
        catalogue = splitter.catalogue
        split, data, names = self._held_out_data(splitter, path, split)
        preprocessor = replace(self.preprocessor, fills_missing=catalogue.missing)
        corruption = self.data.corruption
        samples: Samples
        if isinstance(data, list):
            samples = PatchSamples(data, tuple(self.data.input_shape[1:]), catalogue.missing)
            self.check_scale((case.name, case.inputs) for case in data[:CHECKED_SAMPLES])
        else:
            self.check_rows(data[0])
            if corruption is not None:
                data, corruption = for_scoring(corruption, data, str(path))
                preprocessor = replace(preprocessor, corruption=corruption)
            samples = open_samples(data, split, None)
        known = self.data.known_targets
        problem = check_problem(self.model, samples, None, preprocessor, known, str(path))
        forward = partial(Batch.call, model=self.model)
        with without_tf32(problem.device):
            if isinstance(samples, PatchSamples):
                sums = score_cases(self.model, forward, problem, samples)
            else:
                sums = score(self.model, forward, problem, samples.ordered(self.batch_size))
        found: dict[str, Any] = {"split": split, "samples": samples.count, "metrics": sums.result()}
        if sums.dice is not None:
            classes = [str(problem.metrics.class_names[label]) for label in sums.dice.foreground]
            each = zip(names, sums.dice.of_each_case().tolist(), strict=True)
            found["cases"] = [
                {"sample": name, "dice": dict(zip(classes, scores, strict=True))}
                for name, scores in each
            ]
        return found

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

    def _held_out_data(
        self, splitter: Splitter, path: Path, split: str | None
    ) -> tuple[str, Split, list[str]]:
        """Return the split to score, its data in the run's class numbers, and its sample names."""
        catalogue = splitter.catalogue
        columns = catalogue.target_names
        if columns and self.data.target_names not in (None, columns):
            raise CoarsefineError(
                f"{path} has the targets {', '.join(columns)}, but the run predicts "
                f"{', '.join(self.data.target_names or [])}. Give data with the run's targets."
            )
        split, part, rows = splitter.rows_to_score(self.split.record(splitter), split)
        pair = part.load(rows)

        names, known = catalogue.class_names, self.data.class_names
        if self.data.task.multi_label:  # The reader has put its columns in the run's order.
            names = None
        if names and self.data.task.kind == "segment" and not are_colours(names):
            # dataset.json only gives the numbers names.
            if known not in (None, names):
                raise CoarsefineError(
                    f"{path} numbers its classes as {', '.join(names[:20])}, but the run as "
                    f"{', '.join((known or [])[:20])}. Give masks with the run's numbers."
                )
            names = None
        if names and not known and names != [str(n) for n in range(len(names))]:
            raise CoarsefineError(
                f"{path} names its classes, but the run knows them by number. Give numbered labels."
            )
        if names and known:
            if unknown := sorted(set(names) - set(known)):
                raise CoarsefineError(
                    f"{path} has the class {unknown[0]!r}, which the run never saw. "
                    f"It knows {', '.join(known[:20])}."
                )
            if names != known:
                pair = relabelled(pair, np.array([known.index(name) for name in names]).take)
        task = self.data.task
        ignored = None if self.data.painted_masks else task.ignored
        if splitter.options.objects:
            pair = binarised(pair, ignored)
        elif task.classes == 2 and is_black_and_white(task.kind, labels_of(pair), ignored):
            pair = binarised(pair)
        if values := self.data.mask_values:
            if unknown_values := labels_of(pair) - {*values, self.data.unlabelled_value}:
                raise CoarsefineError(
                    f"The masks of {path} have the value {min(unknown_values)}, which the run "
                    f"never saw. It knows {', '.join(map(str, values))}."
                )
            pair = renumbered(pair, values)
        if (catalogue.padded or values) and task.spatial:
            pair = ignore_padding(pair, task)
        has_own_files = part.files is not None and len(set(part.files)) == part.count
        names = [
            str(part.files[row] if part.files and has_own_files else row) for row in rows.tolist()
        ]
        return split, pair, names
