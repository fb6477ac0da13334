"""The cells that NetCDF's conventions mark as missing, and that xarray takes for data."""

from importlib import import_module
from typing import Any

import numpy as np

from coarsefine.data.rows import Array

LIMITS = "valid_range", "valid_min", "valid_max"


def may_be_invalid(stored: Any) -> bool:
    """Return whether a variable has limits, or marks unwritten cells with its type's default."""
    has_limits = any(name in stored.attrs for name in LIMITS)
    return stored.dtype.kind in "iuf" and (has_limits or _has_default_fill(stored))


def invalid(stored: Any, raw: Array, unpacked: Array) -> Array:
    """Return where the cells `raw` of the variable `stored` are unwritten or beyond its limits."""
    found, attributes = np.zeros(raw.shape, bool), stored.attrs
    if _has_default_fill(stored):
        found |= raw == raw.dtype.type(import_module("netCDF4").default_fillvals[raw.dtype.str[1:]])
    limits = attributes.get("valid_range", [attributes.get(name) for name in LIMITS[1:]])
    for given, is_beyond in zip(np.ravel(limits), (np.less, np.greater), strict=False):
        if (limit := np.asarray(given)).dtype.kind not in "iuf":
            continue
        # Limits are in the stored type, but some packed files give them as unpacked numbers.
        cells = unpacked if limit.dtype.kind == "f" and raw.dtype.kind != "f" else raw
        if cells.dtype.kind == "i" and attributes.get("_Unsigned") == "true":
            cells, limit = (x.astype(f"u{raw.itemsize}") for x in (cells, limit))
        found |= is_beyond(cells, limit.astype(cells.dtype) if cells.dtype.kind == "f" else limit)
    return found


def _has_default_fill(stored: Any) -> bool:
    """Bytes have none, since they need all their values."""
    return "_FillValue" not in stored.attrs and stored.dtype.itemsize > 1
