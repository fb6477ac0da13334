"""Recordings. Every encoding is read as floats from -1 to 1."""

from pathlib import Path

import numpy as np

from coarsefine.data.rows import Array
from coarsefine.io.formats.common import FileFormat, Header, check_cells, extra, reading, suffix
from coarsefine.runtime.files import atomic_write

REMEDY = "Save it again as WAV, or remove it."


def header(path: Path) -> Header:
    with reading(path, REMEDY):
        found = extra("soundfile", path).info(path)
        if not found.frames:
            raise ValueError("it holds no sound")
    check_cells(path, (found.frames,))
    return Header("recording", found.channels, (found.frames,), "float32", (1 / found.samplerate,))


def read(path: Path) -> Array:
    with reading(path, REMEDY):
        return extra("soundfile", path).read(path, dtype="float32", always_2d=True)[0].T


def resampled(cells: Array, length: int) -> Array:
    """Return a recording with `length` samples, and the frequencies that those can hold."""
    spectrum = np.fft.rfft(cells, norm="forward")
    return np.asarray(np.fft.irfft(spectrum, length, norm="forward"), cells.dtype)


def write(target: Path, cells: Array, source: Path) -> None:
    """Write a recording with the encoding and the duration of `source`."""
    soundfile = extra("soundfile", source)
    given = soundfile.info(source)
    rate = given.samplerate * cells.shape[1] // given.frames
    with atomic_write(target) as file:
        soundfile.write(file, cells.T, rate, given.subtype, format=given.format)


FORMAT = FileFormat(
    (".wav", ".flac"),
    header=lambda path, _: header(path),
    read=lambda path, _: read(path),
    write=write,
    result_suffixes=lambda source, *_: (suffix(source),),
)
