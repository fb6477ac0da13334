"""CosmoFlow's TFRecords, as Google's protobuf and TensorBoard's record writer make them."""

import gzip
import io

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, message_factory
from helpers import read
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.summary.writer.record_writer import RecordWriter

from coarsefine import CoarsefineError
from coarsefine.io.arrays import tfrecords

X = np.random.default_rng(0).integers(-9, 300, (5, 8, 8, 8, 4)).astype(np.int16)
Y = np.random.default_rng(0).uniform(-1, 1, (5, 4)).astype(np.float32)


def example_class():
    """The messages of TensorFlow's example.proto that these files use."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages = {
        "BytesList": [("value", field.TYPE_BYTES, True)],
        "FloatList": [("value", field.TYPE_FLOAT, True)],
        "Feature": [("bytes_list", "BytesList", False), ("float_list", "FloatList", False)],
        "Entry": [("key", field.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (key, kind, repeats) in enumerate(fields, 1):
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL
            message.field.add(name=key, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Example"]


EXAMPLE = example_class()


def example(x, y):
    values = {"y": {"float_list": {"value": y}}, "x": {"bytes_list": {"value": [x.tobytes()]}}}
    entries = [{"key": key, "value": value} for key, value in values.items()]
    return EXAMPLE(features={"feature": entries}).SerializeToString()


def framed(record):
    RecordWriter(stream := io.BytesIO()).write(record)
    return stream.getvalue()


def test_plain_and_compressed_files_train_and_are_predicted(run, tmp_path):
    for n in range(5):
        file = tmp_path / "d" / ("train" if n < 3 else "validation") / f"univ_{n}_000.tfrecord"
        file.parent.mkdir(parents=True, exist_ok=True)
        content = framed(example(X[n], Y[n].tolist()))
        file.write_bytes(gzip.compress(content) if n % 2 else content)
    data = read(tmp_path / "d")
    assert np.array_equal(data.train[0][:], np.moveaxis(X[:3], -1, 1))
    assert np.array_equal(data.val[1][:], Y[3:])
    run("train d --steps 1 --method plain --group univ_[0-9]+ --out r")
    run("predict r d/validation --out p.npy")
    assert np.load("p.npy").shape == (2, 4)


@given(st.integers(0, 4200), st.binary(max_size=12), st.booleans())
def test_any_damage_gives_a_message_or_the_samples_shape(tmp_path, at, noise, inside):
    record = example(X[0], Y[0].tolist())
    if inside:
        at %= 60
        content = framed(record[:at] + noise + record[at + 3 :])
    else:
        content = framed(record)[:at] + noise
    (file := tmp_path / "a.tfrecord").write_bytes(content)
    try:
        assert tfrecords.inputs_in(file, None, None)[0].shape == (1, 8, 8, 8, 4)
    except CoarsefineError as error:
        assert "a.tfrecord" in str(error)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"\x0a\xff", "Cannot read .*a.tfrecord"),
        (EXAMPLE(features={"feature": [{"key": "image"}]}).SerializeToString(), "only image"),
        (example(X[0, :3], [1.0]), "no cube"),
        (example(X[0], []), "0 targets"),
    ],
    ids=["no example", "no x", "no cube", "no y"],
)
def test_a_record_of_another_kind_is_explained(tmp_path, record, message):
    (tmp_path / "a.tfrecord").write_bytes(framed(record))
    with pytest.raises(CoarsefineError, match=message):
        read(tmp_path)


def test_a_flipped_bit_is_noticed(tmp_path):
    content = bytearray(framed(example(X[0], Y[0].tolist())))
    content[2000] ^= 1
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(CoarsefineError, match="checksum"):
        read(tmp_path)
