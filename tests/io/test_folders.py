import numpy as np
import pytest
from helpers import class_folders, read, save
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from coarsefine import CoarsefineError, CoarsefineWarning
from coarsefine.io.preprocessing import pad_or_crop

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("name", ["val", "Valid", "validation", "test"])
def test_given_splits_share_their_class_numbers(name, tmp_path):
    class_folders(tmp_path / "train", ("a", "b", "é c"), count=2)
    class_folders(tmp_path / name, ("é c",), count=3, seed=1)
    for litter in (".DS_Store", "a/._0.png", "__MACOSX/a/0.png", ".ipynb_checkpoints/0.png"):
        (tmp_path / "train" / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / litter).write_text("litter")
    data = read(tmp_path)
    assert data.description.class_names == ["a", "b", "é c"]
    assert (data.train[1].tolist(), data.val[1].tolist()) == ([0, 0, 1, 1, 2, 2], [2, 2, 2])


def test_a_seeded_split_is_disjoint_balanced_and_repeatable(tmp_path):
    class_folders(tmp_path, ("bus", "train"), count=20)
    data = read(tmp_path, val_fraction=0.25)
    assert np.bincount(data.val[1]).tolist() == [5, 5]
    assert len({image.tobytes() for image in (*data.train[0], *data.val[0])}) == 40
    assert (read(tmp_path, val_fraction=0.25).val[0] == data.val[0]).all()
    assert (read(tmp_path, val_fraction=0.25, split_seed=1).val[0] != data.val[0]).any()


def test_every_way_of_saving_a_picture_reads_the_same(tmp_path):
    grey = RNG.integers(0, 256, (10, 12)).astype(np.uint8)
    save(tmp_path / "a/0.png", grey)
    for mode in ("RGB", "RGBA", "P", "LA"):
        Image.fromarray(grey).convert(mode).save(tmp_path / f"a/{mode}.PNG")
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "b/turned.png", np.rot90(grey), exif=exif)
    save(tmp_path / "b/deep/lzw.tif", grey, compression="tiff_lzw")
    inputs = read(tmp_path, val_fraction=0).train[0]
    assert inputs.shape == (7, 3, 10, 12)
    assert (inputs == grey).all()


def test_sixteen_bits_keep_their_range(tmp_path):
    deep = RNG.integers(0, 2**16, (10, 12)).astype(np.uint16)
    save(tmp_path / "a/0.png", deep)
    save(tmp_path / "b/0.tif", deep)
    assert (read(tmp_path, val_fraction=0).train[0] == deep).all()
    save(tmp_path / "b/1.png", deep.astype(np.uint8))
    with pytest.raises(CoarsefineError, match="one bit depth"):
        read(tmp_path)


def test_mixed_sizes_may_be_given_a_size(tmp_path):
    save(class_folders(tmp_path) / "light/odd.png", np.zeros((20, 50, 3), np.uint8))
    assert read(tmp_path).description.input_shape == [3, 32, 32]
    assert read(tmp_path, size=[16, 24]).description.input_shape == [3, 16, 24]


@pytest.mark.parametrize("kept", [0, 5, 200])
def test_an_unreadable_image_is_named(kept, tmp_path):
    file = class_folders(tmp_path) / "light/3.png"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(CoarsefineError, match=r"light.3\.png"):
        read(tmp_path)


def test_missing_empty_and_unknown_folders(tmp_path):
    with pytest.raises(CoarsefineError, match="does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(CoarsefineError, match="is empty"):
        read(tmp_path)
    (tmp_path / "train/cat").mkdir(parents=True)
    with pytest.raises(CoarsefineError, match="Found no data"):
        read(tmp_path)
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "val", ("drak",))
    with pytest.raises(CoarsefineError, match="'drak'"):
        read(tmp_path)


def test_splits_under_other_names_are_not_taken_for_classes(tmp_path):
    class_folders(tmp_path / "seg_train", count=2)
    class_folders(tmp_path / "seg_test", count=2)
    with pytest.raises(CoarsefineError, match="look like splits"):
        read(tmp_path)
    (tmp_path / "seg_train").rename(tmp_path / "train")
    with pytest.warns(CoarsefineWarning, match="4 files were not read.*seg_test"):
        assert read(tmp_path).description.class_names == ["dark", "light"]


def test_linked_and_read_only_folders(tmp_path):
    real = class_folders(tmp_path / "real")
    (linked := tmp_path / "linked").mkdir()
    for name in ("dark", "light"):
        (linked / name).symlink_to(real / name)
    due = read(real).train
    (real / "dark/loop").symlink_to(real / "dark")
    (real / "dark/up").symlink_to(real)
    before = sorted(tmp_path.rglob("*"))
    for folder in (linked, real / "dark", real / "light"):
        folder.chmod(0o555)
    np.testing.assert_equal(read(linked).train, due)
    assert sorted(tmp_path.rglob("*")) == before
    (real / "val").symlink_to(tmp_path / "unmounted")
    with pytest.raises(CoarsefineError, match=r"link to .*unmounted"):
        read(real)


def test_names_of_folders_are_no_measurements(tmp_path):
    with pytest.raises(CoarsefineError, match="holds classes"):
        read(class_folders(tmp_path, names=("5", "10")), task="regress")


def test_targets_are_never_ignored(tmp_path):
    noisy, clean = class_folders(tmp_path).iterdir()
    with pytest.raises(CoarsefineError, match=r"--targets.*two folders"):
        read(noisy, task="denoise", targets=str(clean))


def test_images_with_their_own_scale_can_be_predicted(run, tmp_path):
    class_folders(tmp_path / "d")
    run("train d --own-scale --steps 2 --method plain --evaluations 1 --out r")
    assert "16 predictions" in run("predict r d --out p.csv")


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 5)), min_size=1, max_size=3))
def test_cropping_undoes_padding(axes):
    cells = RNG.random((2, *(edge for edge, _ in axes)))
    padded = pad_or_crop(cells, tuple(edge + more for edge, more in axes))
    assert padded.sum() == pytest.approx(cells.sum())
    assert np.array_equal(pad_or_crop(padded, cells.shape[1:]), cells)
