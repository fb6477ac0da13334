"""All that `auto` knows of a model and its data, as plain data. A run stores it."""

from dataclasses import dataclass, replace

from coarsefine.grids.level import Grid, Level, scaled, spacing_on
from coarsefine.planning.pace import Pace

Names = tuple[str, ...]


@dataclass(frozen=True)
class Candidate:
    """A grid on which the model might train."""

    factor: float
    """How many times coarser than full resolution its finest axis is."""
    level: Level
    kept: tuple[float, ...]
    """What a round trip to this grid and back keeps: of each class its Dice, of each channel of a
    field 1 less its relative error, and with one target a sample the inputs' variance."""


@dataclass(frozen=True)
class Fingerprint:
    candidates: tuple[Candidate, ...]
    """Full resolution, and then ever coarser grids."""
    pace: Pace
    can_review: bool
    is_pretrained: bool
    continues_a_run: bool
    must_stay_full: str | None
    """Why the model cannot stay on a coarse grid, if it cannot."""
    has_noisy_norms: bool
    """Whether the targets are quantities, and batch norm makes a prediction depend on its batch."""

    @property
    def full(self) -> Level:
        return self.candidates[0].level

    def edges_on(self, grid: Candidate) -> Grid:
        """Return the edges of a whole sample on `grid`."""
        return grid.level.grid

    def without(self, grid: Grid) -> "Fingerprint":
        """Return it without a coarse grid on which a step has failed."""
        coarse = (one for one in self.candidates[1:] if one.level.grid != grid)
        return replace(self, candidates=(self.candidates[0], *coarse))


@dataclass(frozen=True)
class SampleFingerprint(Fingerprint):
    """For one class or vector a sample, and for a user's step."""

    lr: float
    follows_grid: bool
    """Whether what the model learns on one grid is of use on another."""
    last_layer: Names
    later_layers: Names
    """A pretrained model's parameters that learn while others are frozen, if any can be."""
    is_dense: bool = False
    """Whether a sample has many targets, as with boxes."""
    pools_values: bool = False
    """Whether the targets are quantities, which the model reads from means over the grid."""
    stride: float = 1.0
    """The input's edge divided by that of the model's smallest feature map, as 32 in ResNet-18."""
    measure: str = "variance of the inputs"
    """What the candidates keep."""


@dataclass(frozen=True)
class MapFingerprint(Fingerprint):
    """For label maps, fields and restorations."""

    has_classes: bool
    layout: float
    """How far the label maps of different samples agree beyond chance, from 0 to 1."""
    is_restoration: bool
    extent: Grid
    """The edges of a typical whole sample. They exceed the grid if that is one of a patch."""
    is_patched: bool
    spacing: tuple[float, ...]
    kept_axes: tuple[int, ...]
    view: int | None
    """How many cells across the model sees, or None if it sees every place of its input."""
    sees_all: bool
    """Whether every output depends on all of the input, if only through a norm or a mean."""
    takes_windows: bool
    can_refine: bool
    passes: int
    """Those of a step, on all ranks together."""

    def edges_on(self, grid: Candidate) -> Grid:
        return scaled(self.extent, self.full.grid, grid.level.grid)

    def spacing_on(self, grid: Candidate) -> list[float]:
        """Return the lengths of a cell of `grid`."""
        return spacing_on(grid.level.grid, self.full.grid, self.spacing)
