"""The option `init_from`: starting a run from the weights of a finished one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from coarsefine.errors import CoarsefineError, warn
from coarsefine.io.description import Description
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.split import StoredSplit
from coarsefine.surgery.state_dicts import state_of
from coarsefine.surgery.wrappers import unwrapped
from coarsefine.tasks.problem import Problem

CONTINUED_LR = 0.5
"""A run that trains on starts its schedule again, at this share of the earlier peak."""


@dataclass(frozen=True)
class EarlierRun:
    folder: RunFolder
    summary: dict[str, Any]

    @classmethod
    def open(cls, path: str | Path) -> "EarlierRun":
        folder = RunFolder(path)
        return cls(folder, folder.read_summary())

    @property
    def data(self) -> Description:
        return Description.from_dict(self.summary["data"])

    @property
    def model(self) -> dict[str, Any]:
        return self.summary["model"]

    @property
    def split(self) -> StoredSplit:
        return StoredSplit(self.folder)

    def load_into(self, model: nn.Module) -> bool:
        """Copy each tensor whose name and shape the model has. Return whether that was all."""
        stored, current = self.folder.read_weights(model), state_of(model)
        fitting = {
            name: tensor
            for name, tensor in stored.items()
            if name in current
            and getattr(current[name], "shape", None) == getattr(tensor, "shape", None)
        }
        with unwrapped(model) as plain:
            left = [name for name, _ in plain.named_parameters() if name not in fitting]
        if len(left) > len(list(model.parameters())) / 2:
            raise CoarsefineError(
                f"The run in {self.folder.path} has no weights of the right shape for most of the "
                f"model, such as {left[0]}. Give the model that it had, {self.model['name']}."
            )
        if left:
            warn(
                f"{', '.join(left[:6])} did not fit {self.folder.path}'s weights, and start afresh."
            )
        self.folder.load_weights(model, fitting)
        return not left

    def continued(self, problem: Problem) -> Problem:
        """Return `problem`, set to train on as this run did if its data looks the same."""
        data, config, flags = self.data, problem.config, self.folder.read_config()
        samples = {"train": problem.train.count, "val": problem.val.count if problem.val else 0}
        before = self.summary["samples"], data.task, tuple(data.input_shape[1:])
        if before != (samples, problem.task, problem.grid):
            return problem
        is_open = config.optimizer is None and not config.adamw_settings
        if is_open and flags.get("optimizer") and flags["lr"]:
            config = replace(config, optimizer=flags["optimizer"], lr=CONTINUED_LR * flags["lr"])
        return replace(problem.with_config(config), continues_a_run=True)
