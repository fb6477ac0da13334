"""What datasets and loaders that are read afresh have in common: every read costs a decoding."""

from collections.abc import Iterator
from itertools import islice

from torch import Tensor

from coarsefine.data.batch import Batch
from coarsefine.data.samples import SCAN_BATCH, Samples
from coarsefine.grids.resample import is_integer
from coarsefine.runtime.clock import now

SCANNED_SAMPLES, SCANNED_SHARE = 512, 0.25
"""Before training, so many targets are looked at, or this share of them if that is more."""
TIMED_BATCHES = 6


class ReadAfresh(Samples):
    name: str
    reloads_samples = True
    _seconds_per_sample: float | None = None

    def targets_to_check(self) -> Iterator[Tensor]:
        most = max(SCANNED_SAMPLES, round(SCANNED_SHARE * self.count))
        return self._scanned(self._timed(self.ordered(SCAN_BATCH, most)))

    def loading_seconds(self) -> float:
        if self._seconds_per_sample is None:
            for _ in islice(self._timed(self.ordered(SCAN_BATCH)), TIMED_BATCHES):
                pass
        return self._seconds_per_sample or 0.0

    def checked(self, batch: Batch) -> Batch:
        """Return `batch` if its labels are sound."""
        if batch.form is None and batch.targets.is_cpu and is_integer(batch.targets):
            self._check_labels(batch.targets.numpy(), self.name)
        return batch

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Note how fast `batches` come after the first, which waits for any workers to start."""
        start, samples = None, 0
        for batch in batches:
            if start is None:
                start = now()
            else:
                samples += len(batch)
                self._seconds_per_sample = (now() - start) / samples
            yield batch
