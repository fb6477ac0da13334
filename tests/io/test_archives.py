"""MNIST's IDX files and CIFAR's binary archives."""

import gzip
import struct
import tarfile

import numpy as np
import pytest
from helpers import read

import coarsefine as cf

RNG = np.random.default_rng(0)
DIGITS, PHOTOS = RNG.integers(0, 256, (12, 5, 7), "u1"), RNG.integers(0, 256, (12, 3, 32, 32), "u1")
LABELS = (np.arange(12) % 3).astype("u1")


def assert_holds(data, inputs, labels):
    for found, rows in ((data.train, slice(8)), (data.val, slice(8, 12))):
        np.testing.assert_array_equal(found[0][:], inputs[rows])
        np.testing.assert_array_equal(found[1][:], labels[rows])


def mnist(folder, name="{split}-{kind}-idx{dims}-ubyte", pack=bytes):
    for split, rows in (("train", slice(8)), ("t10k", slice(8, 12))):
        for kind, array in (("images", DIGITS[rows]), ("labels", LABELS[rows])):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            path = folder / name.format(split=split, kind=kind, dims=array.ndim)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(pack(header + array.tobytes()))
    return folder


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{split}-{kind}-idx{dims}-ubyte", bytes),
        ("{split}-{kind}-idx{dims}-ubyte.gz", gzip.compress),
        ("{split}-{kind}-idx{dims}-ubyte.gz", bytes),
        ("{split}-{kind}.idx{dims}-ubyte", bytes),
        ("raw/{split}-{kind}-idx{dims}-ubyte", bytes),
        ("{split}-{kind}-idx{dims}-ubyte/{split}-{kind}.idx{dims}-ubyte", bytes),
    ],
)
def test_idx_files_as_people_have_them(tmp_path, name, pack):
    assert_holds(read(mnist(tmp_path, name, pack)), DIGITS[:, None], LABELS)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no IDX file of test labels"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "t10k-labels.*header promises"),
        (lambda path: path.write_text("<html>Not found</html>"), "t10k-labels.*does not start"),
        (lambda path: path.write_bytes(gzip.compress(path.read_bytes())[:-9]), "t10k.*EOFError"),
        (lambda path: path.with_name(f"other-{path.name}").touch(), "several data sets"),
    ],
)
def test_a_bad_idx_file_is_named(tmp_path, spoil, cause):
    spoil(mnist(tmp_path) / "t10k-labels-idx1-ubyte")
    with pytest.raises(cf.CoarsefineError, match=cause):
        read(tmp_path)


def cifar(folder, hundred=False):
    folder.mkdir()
    labels = [LABELS % 2, LABELS] if hundred else [LABELS]
    records = np.column_stack([*labels, PHOTOS.reshape(12, -1)])
    files = {"data_batch_1": records[:5], "data_batch_2": records[5:8], "test_batch": records[8:]}
    for name, own in ({"train": records[:8], "test": records[8:]} if hundred else files).items():
        (folder / f"{name}.bin").write_bytes(own.tobytes())
    (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("z\ny\nx\n\n")
    return folder


def packed(folder):
    with tarfile.open(path := folder.parent / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("given", [lambda folder: folder, lambda folder: folder.parent, packed])
def test_cifar_packed_or_not(tmp_path, hundred, given):
    data = read(given(cifar(tmp_path / "cifar-10-batches-bin", hundred)))
    assert_holds(data, PHOTOS, LABELS)
    assert data.description.class_names == ["z", "y", "x"]


def test_the_coarse_labels_of_cifar_100(tmp_path):
    assert_holds(read(cifar(tmp_path / "c", True), target_key="coarse"), PHOTOS, LABELS % 2)


def test_a_bad_cifar_is_named(tmp_path):
    archive = packed(folder := cifar(tmp_path / "c"))
    archive.write_bytes(archive.read_bytes()[:9000])
    (folder / "data_batch_2.bin").write_bytes(b"0" * 4000)
    for path, cause in ((archive, "Cannot read .*cifar.tar.gz"), (folder, "data_batch_2.bin has")):
        with pytest.raises(cf.CoarsefineError, match=cause):
            read(path)
    for file in folder.glob("*.bin"):
        file.rename(file.with_suffix(""))
    with pytest.raises(cf.CoarsefineError, match="Download the binary version"):
        read(folder)


def test_both_train_and_evaluate(run, tmp_path):
    (tmp_path / "mnist").mkdir()
    for data in (mnist(tmp_path / "mnist").name, packed(cifar(tmp_path / "c")).name):
        run(f"train {data} --model cifar-resnet --method plain --steps 1 --out run --overwrite")
        assert "accuracy" in run(f"evaluate run {data}")


def test_an_archive_that_promises_too_much_is_not_unpacked(tmp_path):
    header = b"\0\0\x08\x03" + struct.pack(">III", 10**5, 10**3, 10**3)
    for kind in ("images-idx3", "labels-idx1"):
        (tmp_path / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(header + bytes(99)))
    with pytest.raises(cf.CoarsefineError, match="100,000,000,000 bytes, and the limit"):
        read(tmp_path)
