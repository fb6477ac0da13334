"""What a reader settles about its samples, declared once for the catalogue and the description."""

import math
from dataclasses import dataclass, field
from typing import Any

from coarsefine.config.options import names_of

DEFAULT_CHOICES: dict[str, Any] = {
    "exif": True,
    "alpha": False,
    "masks_beside": False,
    "objects": False,
    "unpack": False,
    "nodata_tags": False,
    "unit_channels": [],
    "resample": False,
}
"""What a run records for the options of reading that its data gave no occasion to choose."""


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """What a reader has settled about its samples. It passes whole into a run's `Description`."""

    channel_axis: str | None = None
    """Where array files have their channels. None for image files."""
    image_dtype: str | None = None
    """The bit depth of image files."""
    target_names: list[str] | None = None
    rate: int | None = None
    """The sample rate of recordings, in Hz."""
    own_scale: bool = False
    """Whether each file is standardised by itself, before any standardisation that all share."""
    patches: bool = False
    """Whether the model takes random patches of the samples, so that predictions slide a window."""
    spacing: list[float] | None = None
    """A cell's edges in training, in millimetres, if the files give them."""
    channel_files: bool = False
    """Whether each channel has a file of its own, named as in nnU-Net."""
    fitting: str | None = None
    """How files are brought to one shape: "resize", or "pad" with zeros and crop.

    "letterbox" scales an image to fit and pads it. "shrink" pads too, but scales down what is
    too large. Both keep the aspect.
    """
    missing: bool = False
    """Whether inputs and fields may have missing cells, which are read as NaN."""
    nodata: float | None = None
    """The value that marks those, if it is the same in all files and is not NaN."""
    choices: dict[str, Any] = field(default_factory=DEFAULT_CHOICES.copy)
    """The values that the reader has chosen for options that may be left out."""

    def settings(self) -> dict[str, Any]:
        """Return the fields of this class alone, by name."""
        return {name: getattr(self, name) for name in names_of(ReadSettings)}

    @property
    def pads(self) -> bool:
        """Whether files keep the size of their cells, as far as they fit."""
        return self.fitting in ("pad", "shrink")

    @property
    def keeps_aspect(self) -> bool:
        return self.fitting in ("letterbox", "shrink")

    @property
    def missing_value(self) -> float | None:
        """The value of missing cells, as the option `nodata` has it."""
        if not self.missing:
            return None
        return math.nan if self.nodata is None else self.nodata
