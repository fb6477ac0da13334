"""How large an input may be. Each limit is checked from a header, before anything is unpacked."""

from coarsefine.errors import CoarsefineError

FILE_CELLS = 2**31
"""The cells of one image, volume or recording."""
ARCHIVE_BYTES = 2**36
"""One array of a .npz or .mat file, unpacked."""
SMALL_ARCHIVE_BYTES = 2**31
"""An IDX file or a CIFAR archive, unpacked."""
RECORD_BYTES = 2**31
"""One TFRecord, unpacked."""
TABLE_BYTES = 2**28
CONFIG_BYTES, CONFIG_VALUES = 2**20, 10**5


def check_limit(what: object, amount: int, unit: str, limit: int, remedy: str) -> None:
    """Raise an error that names `what` and the `remedy` if `amount` is over `limit`."""
    if amount > limit:
        raise CoarsefineError(f"{what} has {amount:,} {unit}, and the limit is {limit:,}. {remedy}")
