"""MLPerf's CosmoFlow files: TFRecords with one sample each, whose `x` is a box and `y` its targets.

A record is a length, a protocol buffer of the type `Example`, and a checksum after each.
"""

import gzip
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.disk_cache import Key
from coarsefine.data.rows import Array, LazyArray, Rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, format_shape
from coarsefine.io.arrays import naming
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.decoding import decode_all
from coarsefine.io.description import Description
from coarsefine.io.formats.common import extra, reading
from coarsefine.io.limits import RECORD_BYTES, check_limit
from coarsefine.io.paths import all_files, warn_of_unread

SUFFIXES = (".tfrecord", ".tfrecords", ".tfrecord.gz", ".tfrecords.gz")
CHANNELS, DTYPE = 4, np.dtype("<i2")
REMEDY = "Copy it again, or remove it. It must be like MLPerf's CosmoFlow files."
VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}
"""The other wire types of a protocol buffer."""
BYTES_LIST, FLOAT_LIST = 1, 2


def find(
    path: Path, options: ReadOptions, store: Store, like: Description | None
) -> Catalogue | None:
    if not (files := _files(path)):
        return None
    if path.is_dir():
        warn_of_unread(path, files)
    splits: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        named = filter(None, map(naming.split_of, file.relative_to(path).parts))
        splits[next(named, "train")].append(file)
    if len(splits) == 1:
        splits = {"train": files}
    shape = _read(files[0])[0].shape
    arrays: dict[str, tuple[Rows, Rows]] = {
        split: (_boxes(members, shape), _targets(members, shape, store))
        for split, members in splits.items()
    }
    options = replace(options, channel_axis="last")
    return catalogue_of("TFRecords", arrays, path, options, like, files=splits)


def holds_tfrecords(path: Path) -> bool:
    return bool(_files(path))


def inputs_in(path: Path) -> tuple[LazyArray, list[str]]:
    """Return the samples to predict for, and a name for each."""
    files = _files(path)
    names = [file.relative_to(path if path.is_dir() else path.parent).as_posix() for file in files]
    return _boxes(files, _read(files[0])[0].shape), names


def _files(path: Path) -> list[Path]:
    files = all_files(path) if path.is_dir() else [path]
    return [file for file in files if file.name.lower().endswith(SUFFIXES)]


def _boxes(files: list[Path], shape: tuple[int, ...]) -> LazyArray:
    return LazyArray(partial(_read_boxes, files, shape), (len(files), *shape), DTYPE)


def _read_boxes(files: list[Path], shape: tuple[int, ...], rows: Array) -> Array:
    return np.stack([_read(files[row], shape)[0] for row in rows.tolist()])


def _targets(files: list[Path], shape: tuple[int, ...], store: Store) -> Array:
    """Return every file's targets. That takes reading all of them, so they are kept."""

    def read_all() -> list[list[float]]:
        size = DTYPE.itemsize * int(np.prod(shape))
        found = list(decode_all(lambda file: _read(file, shape)[1].tolist(), files, size))
        for file, targets in zip(files, found, strict=True):
            if len(targets) != len(found[0]) or not targets:
                raise CoarsefineError(
                    f"{file} has {len(targets)} targets in y, and {files[0]} has {len(found[0])}. "
                    "Give all files the same ones."
                )
        return found

    return np.array(store.remembered(Key.of_files(files, "targets"), read_all), np.float32)


def _read(path: Path, shape: tuple[int, ...] | None = None) -> tuple[Array, Array]:
    """Return a file's box, channels last, and its targets. The box must have `shape`."""
    with reading(path, REMEDY), path.open("rb") as raw:
        start = raw.read(12)
        raw.seek(0)
        # The files are named alike whether or not they are compressed.
        is_plain = start[8:] == _checksum(start[:8], path)
        features = _features(_only_record(raw if is_plain else gzip.GzipFile(fileobj=raw), path))
        if "x" not in features:
            raise ValueError(f"it has no feature x, only {naming.listing(features)}")
        cells = np.frombuffer(features["x"].get(BYTES_LIST, b""), DTYPE)
        edge = round((len(cells) / CHANNELS) ** (1 / 3))
        if edge == 0 or len(cells) != CHANNELS * edge**3:
            raise ValueError(f"its {len(cells):,} values in x are no cube of {CHANNELS} channels")
        targets = np.frombuffer(features.get("y", {}).get(FLOAT_LIST, b""), "<f4")
    cells = cells.reshape(edge, edge, edge, CHANNELS)
    if shape not in (None, cells.shape):
        raise CoarsefineError(
            f"{path} holds a box of {format_shape(cells.shape)}, and the first file one of "
            f"{format_shape(shape or ())}. Move away the files that belong to other data."
        )
    return cells, targets


def _only_record(file: IO[bytes] | gzip.GzipFile, path: Path) -> memoryview:
    def checked(count: int) -> bytes:
        content = file.read(count)
        if len(content) < count or file.read(4) != _checksum(content, path):
            raise ValueError("it is cut short, or a checksum is wrong")
        return content

    [length] = struct.unpack("<Q", checked(8))
    check_limit(f"A record of {path}", length, "bytes", RECORD_BYTES, REMEDY)
    record = checked(length)
    if file.read(1):
        raise ValueError("it holds more than one record")
    return memoryview(record)


def _checksum(content: bytes, path: Path) -> bytes:
    """Return CRC-32C, rotated and offset as the format asks."""
    crc = extra("google_crc32c", path).value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _features(example: memoryview) -> dict[str, dict[int, bytes]]:
    """Return each feature's values as bytes, by its name and the kind of its list."""
    found = {}
    for _, features in _fields(example):
        for _, entry in _fields(features):
            parts = dict(_fields(entry))
            lists = _fields(parts.get(2, memoryview(b"")))
            found[str(parts.get(1, b""), "utf-8")] = {
                kind: b"".join(value for _, value in _fields(values)) for kind, values in lists
            }
    return found


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each field of a protocol buffer, whole numbers apart."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == VARINT:
            _, at = _varint(message, at)
            continue
        length = FIXED_BYTES.get(wire_type)
        if wire_type == DELIMITED:
            length, at = _varint(message, at)
        if length is None or number == 0 or at + length > len(message):
            raise ValueError("its record is no Example")
        yield number, message[at : at + length]
        at += length


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """Return the whole number that starts at `at`, and where it ends."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("its record is no Example")
