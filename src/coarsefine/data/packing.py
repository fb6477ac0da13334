"""Values that a file stores packed, as the CF conventions of NetCDF and xarray describe."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from coarsefine.data.rows import Array


class Packing(NamedTuple):
    scale: float
    offset: float
    fill: float | None
    """The stored value of missing cells."""

    @classmethod
    def of(cls, attributes: Mapping[str, Any], dtype: np.dtype) -> "Packing | None":
        """Return what an array's attributes say, or None if its values are as they are stored."""
        numbers = {
            name: float(value[0])
            for name in ("scale_factor", "add_offset", "_FillValue")
            if (value := np.ravel(attributes.get(name, []))).size and value.dtype.kind in "iuf"
        }
        found = cls(
            numbers.get("scale_factor", 1), numbers.get("add_offset", 0), numbers.get("_FillValue")
        )
        # Labels may have a fill value too, and must stay whole numbers.
        marks_floats = dtype.kind == "f" and found.fill is not None and not np.isnan(found.fill)
        return found if (found.scale, found.offset) != (1, 0) or marks_floats else None

    def unpacked(self, stored: Array) -> Array:
        """Return float32 in the array's own units, with NaN for missing cells."""
        values = (np.asarray(stored, np.float64) * self.scale + self.offset).astype(np.float32)
        return values if self.fill is None else np.where(stored == self.fill, np.nan, values)
