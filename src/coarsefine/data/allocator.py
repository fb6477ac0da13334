"""Where a reader puts the arrays that it decodes."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import DTypeLike

from coarsefine.data.rows import Array


class Allocator(ABC):
    @abstractmethod
    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """Return an unfilled array in C order."""

    def allocate(
        self, shape: tuple[int, ...], dtype: DTypeLike, channels_last: bool = False
    ) -> Array:
        """Return an unfilled array. With `channels_last`, axis 1 varies fastest in memory."""
        if channels_last and shape[1] > 1:
            return np.moveaxis(self.allocate((shape[0], *shape[2:], shape[1]), dtype), -1, 1)
        return self._empty(shape, np.dtype(dtype))

    def widened(self, array: Array, filled: int, dtype: np.dtype) -> Array:
        """Return `array`, or a copy of its first `filled` rows in a type that holds `dtype`."""
        if np.can_cast(dtype, array.dtype):
            return array
        wider = self.allocate(array.shape, np.promote_types(dtype, array.dtype))
        wider[:filled] = array[:filled]
        return wider
