"""MLPerf's CosmoFlow files: TFRecords with one sample each, whose `x` is a box and `y` its targets.

A record is a length, a protocol buffer of the type `Example`, and a checksum after each.
"""

import gzip
import struct
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from coarsefine.config.reading import ReadOptions
from coarsefine.data.rows import Array, LazyArray, Rows
from coarsefine.data.store import Store
from coarsefine.errors import CoarsefineError, describe, format_shape
from coarsefine.io.arrays import naming
from coarsefine.io.arrays.pairs import catalogue_of
from coarsefine.io.catalogue import Catalogue
from coarsefine.io.decoding import decode_all
from coarsefine.io.description import Description
from coarsefine.io.formats.common import extra, reading
from coarsefine.io.keys import key_of
from coarsefine.io.limits import RECORD_BYTES, check_limit
from coarsefine.io.paths import all_files, warn_of_unread

SUFFIXES = (".tfrecord", ".tfrecords", ".tfrecord.gz", ".tfrecords.gz")
CHANNELS, DTYPE = 4, np.dtype("<i2")
REMEDY = "Copy it again, or remove it. It must be like MLPerf's CosmoFlow files."
EXAMPLE_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type {
  name: "Example"
  field { name: "features" number: 1 type_name: "Features" }
}
message_type {
  name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
  nested_type {
    name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" }
  }
}
message_type {
  name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "BytesList" }
  field { name: "float_list" number: 2 type_name: "FloatList" }
}
message_type {
  name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT }
}
"""
"""The part of TensorFlow's `Example` that these files use, as a `FileDescriptorProto`."""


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


def holds(path: Path) -> bool:
    return bool(_files(path))


def inputs_in(path: Path, key: str | None, like: Description) -> tuple[LazyArray, list[str]]:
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
    """Return every file's targets. That takes reading all of them, so they are cached."""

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

    return np.array(store.remembered(key_of(files, "targets"), read_all), np.float32)


def _read(path: Path, shape: tuple[int, ...] | None = None) -> tuple[Array, Array]:
    """Return a file's box, channels last, and its targets. The box must have `shape`."""
    with reading(path, REMEDY), path.open("rb") as raw:
        start = raw.read(12)
        raw.seek(0)
        # The files are named alike whether or not they are compressed.
        is_plain = start[8:] == _checksum(start[:8], path)
        record = _only_record(raw if is_plain else gzip.GzipFile(fileobj=raw), path)
        features = _example_class().FromString(record).features.feature
        if "x" not in features:
            raise ValueError(f"it has no feature x, only {naming.listing(sorted(features))}")
        cells = np.frombuffer(b"".join(features["x"].bytes_list.value), DTYPE)
        edge = round((len(cells) / CHANNELS) ** (1 / 3))
        if edge == 0 or len(cells) != CHANNELS * edge**3:
            raise ValueError(f"its {len(cells):,} values in x are no cube of {CHANNELS} channels")
        targets = np.array(features["y"].float_list.value, np.float32)
    cells = cells.reshape(edge, edge, edge, CHANNELS)
    if shape not in (None, cells.shape):
        raise CoarsefineError(
            f"{path} holds a box of {format_shape(cells.shape)}, and the first file one of "
            f"{format_shape(shape or ())}. Move away the files that belong to other data."
        )
    return cells, targets


def _only_record(file: IO[bytes] | gzip.GzipFile, path: Path) -> bytes:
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
    return record


def _checksum(content: bytes, path: Path) -> bytes:
    """Return CRC-32C, rotated and offset as the format asks."""
    crc = extra("google_crc32c", path).value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _example_class() -> Any:
    """Return the message class `Example`, which is built without TensorFlow."""
    try:
        from google.protobuf import descriptor_pb2, message_factory, text_format
    except ImportError as error:
        raise CoarsefineError(
            f"Reading TFRecords needs protobuf: {describe(error)}. Run 'pip install protobuf'."
        ) from error
    schema = text_format.Parse(EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])["Example"]
