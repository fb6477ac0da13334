"""The option `init_from`: starting a run from the weights of a finished one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from coarsefine import methods
from coarsefine.errors import CoarsefineError, warn
from coarsefine.grids.level import grid_name
from coarsefine.io.description import Description
from coarsefine.plans import Method
from coarsefine.runs.folder import RunFolder
from coarsefine.runs.split import StoredSplit
from coarsefine.surgery.state_dicts import state_of
from coarsefine.surgery.wrappers import unwrapped
from coarsefine.tasks.problem import Problem

COARSE = "coarse."
"""What the names of a model's weights begin with, if it has stayed on a coarse grid."""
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
        if self.summary["resolution"] is not None:  # A refiner is learned anew.
            stored = {n.removeprefix(COARSE): x for n, x in stored.items() if n.startswith(COARSE)}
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

    def on_its_grid(self, problem: Problem, method: Method) -> Problem:
        """Return `problem`, set to train on the grid on which this run's weights were learned."""
        config, stored = problem.config, self.summary["resolution"]
        factors = [1.0] if stored is None else stored["factors"]
        factor, earlier = max(factors), self.folder.read_config().get("resolution")
        if (
            stored
            and config.resolution is None
            and isinstance(method, methods.Auto | methods.Plain)
        ):
            problem = problem.with_config(config := replace(config, resolution="auto"))
        same = ("auto", factor, earlier) if stored else ("auto", "full", None)
        if config.resolution not in same or (stored and config.resolution is None):
            warn(
                f"The weights of {self.folder.path} were learned at {grid_name(factor)}, and now "
                "train on another grid, where they compute something else. To keep what they know, "
                "leave out resolution and method."
            )
        return replace(problem, learned_factors=factors)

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
