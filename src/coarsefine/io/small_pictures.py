"""Decodes small, plain pictures in one pass. Worker processes import this module, and no torch.

For such a file, opening it costs about as much as decoding it, and most of both is Python. So
its header, its fingerprint and its sample all come from one decoding, and threads would not help.
"""

import io
from collections.abc import Sequence

from PIL import ExifTags, Image

LARGEST_FILE, MOST_CELLS = 2**17, 2**16
Picture = tuple[int, int, int, bytes]
"""The height, the width, the number of channels, and the values in that order."""


def decode(paths: Sequence[str]) -> list[Picture | None]:
    """Return each picture, or None for one that needs the general reader."""
    return [*map(_decode, paths)]


def may_have_tags(content: bytes) -> bool:
    """Return whether a JPEG or PNG file may hold an orientation."""
    return b"Exif" in content or b"eXIf" in content or b"exif" in content or b"adobe" in content


def _decode(path: str) -> Picture | None:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = file.read(LARGEST_FILE)
        if len(content) == LARGEST_FILE or (content[1:4] == b"PNG" and content[24] > 8):
            return None  # It is large, or has 16 bits, which Pillow would cut.
        image = Image.open(io.BytesIO(content), formats=("JPEG", "PNG"))
        width, height = image.size
        if image.mode not in ("L", "RGB") or width * height > MOST_CELLS:
            return None
        if getattr(image, "is_animated", False):
            return None
        if may_have_tags(content) and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return None
        return height, width, 1 if image.mode == "L" else 3, image.tobytes()
    except Exception:  # The general reader says what is wrong with it.
        return None
