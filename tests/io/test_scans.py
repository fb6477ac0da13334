"""DICOM, NRRD and MetaImage, and a folder for each case."""

import struct

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import read, save, waves

from coarsefine import CoarsefineError
from coarsefine.data.store import Store
from coarsefine.io import formats
from coarsefine.io.keys import key_of

QUICK = "--steps 1 --method plain --evaluations 1 --model-options.widths=[2,4]"
CT = "1.2.840.10008.5.1.4.1.1.2"


def write_slice(path, cells, series="1.2", position=None, slope=1, intercept=0, axes="1 0 0 0 1 0"):
    """Write DICOM by the standard's own rules, and not with the library that reads it."""

    def element(group, code, kind, value):
        value = value.encode() if isinstance(value, str) else value
        value += (b"\0" if kind == "UI" else b" ") * (len(value) % 2)
        size = struct.pack("<2xI" if kind == "OW" else "<H", len(value))
        return struct.pack("<HH", group, code) + kind.encode() + size + value

    numbers = {
        2: 1,
        0x10: len(cells),
        0x11: len(cells[0]),
        0x100: 16,
        0x101: 16,
        0x102: 15,
        0x103: 1,
    }
    body = [
        *[(8, 0x16, "UI", CT), (8, 0x18, "UI", "1.3"), (0x20, 0xE, "UI", series)],
        *[(0x20, 0x37, "DS", axes.replace(" ", "\\")), (0x28, 4, "CS", "MONOCHROME2")],
        *[(0x28, 0x30, "DS", "0.5\\0.75"), (0x7FE0, 0x10, "OW", cells.astype("<i2").tobytes())],
        *[(0x28, 0x1052, "DS", str(intercept)), (0x28, 0x1053, "DS", str(slope))],
        *[(0x28, code, "US", struct.pack("<H", value)) for code, value in numbers.items()],
        *([(0x20, 0x32, "DS", "\\".join(map(str, position)))] if position else []),
    ]
    meta = element(2, 2, "UI", CT) + element(2, 0x10, "UI", "1.2.840.10008.1.2.1")
    head = bytes(128) + b"DICM" + element(2, 0, "UL", struct.pack("<I", len(meta))) + meta
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(head + b"".join(element(*one) for one in sorted(body)))


def scan(seed=0):
    """Whole numbers, as (slices, rows, columns)."""
    return (100 * waves(1, (7, 10, 12), seed)[0, 0].numpy()).astype(np.int16)


def write_series(folder, cells, name="{}.dcm"):
    for number, one in enumerate(cells):  # The names are in another order than the positions.
        write_slice(folder / name.format(number * 3 % 7), one, position=(5, -8, 2 * number))


AFFINE = np.array([[-0.75, 0, 0, -5], [0, -0.5, 0, 8], [0, 0, 2, 0], [0, 0, 0, 1]])
"""That of `write_series`, worked out by hand."""


def write_volume(path, cells):
    """Write the cells at the place that `write_series` gives them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".nii" in path.name:
        return nib.save(nib.Nifti1Image(cells.T, AFFINE), path)
    image = sitk.GetImageFromArray(cells)
    image.SetSpacing((0.75, 0.5, 2))
    image.SetOrigin((5, -8, 0))
    return sitk.WriteImage(image, path)


def mask_of(cells):
    return (cells > 0).astype(np.uint8)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd", "{}.dcm", "IM{}", "1.2.{}"])
def test_a_scan_is_the_same_sample_in_every_format(tmp_path, name):
    write_volume(tmp_path / "a.nii", scan())
    path = tmp_path / ("1.2.840" if "{" in name else name)
    write_series(path, scan(), name) if "{" in name else write_volume(path, scan())
    assert formats.header(path, None) == formats.header(tmp_path / "a.nii", None)
    np.testing.assert_array_equal(formats.read(path, None)[0], scan().T[::-1, ::-1])
    formats.check_aligned(path, tmp_path / "a.nii", "mask")


def test_each_slice_has_its_own_slope_and_intercept(tmp_path):
    slopes = np.array([1, 1, 0.25, 300, 1, 2.5, 1])
    for n, cells in enumerate(scan()):
        write_slice(tmp_path / f"{n}.dcm", cells, "1.2", (0, 0, -n), slopes[n], -1024)
    due = scan() * slopes[:, None, None] - 1024
    np.testing.assert_array_equal(formats.read(tmp_path, None)[0], due.T[::-1, ::-1, ::-1])


def test_a_sagittal_series_is_ordered_along_its_own_normal(tmp_path):
    for n, cells in enumerate(scan()):
        write_slice(tmp_path / f"{n * 3 % 7}.dcm", cells, position=(n, 0, 0), axes="0 1 0 0 0 -1")
    due = scan().transpose(0, 2, 1)[::-1, ::-1, ::-1]
    np.testing.assert_array_equal(formats.read(tmp_path, None)[0], due)
    assert formats.header(tmp_path, None).spacing == (1, 0.75, 0.5)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda d: (d / "2.dcm").unlink(), "2 to 4 mm apart"),
        (lambda d: (d / "copy.dcm").write_bytes((d / "2.dcm").read_bytes()), "one position"),
        (lambda d: (d / "0.dcm").write_bytes((d / "0.dcm").read_bytes()[:600]), r"0\.dcm"),
        (
            lambda d: [write_slice(d / f"b{n}", scan()[0], "1.9", (0, 0, n)) for n in range(3)],
            "several DICOM",
        ),
    ],
)
def test_a_series_that_is_no_volume_is_refused(tmp_path, harm, message):
    write_series(tmp_path, scan())
    write_slice(tmp_path / "scout.dcm", scan()[0, :5], "1.7", (0, 0, 0))
    assert formats.read(tmp_path, None).shape == (1, 12, 10, 7)
    harm(tmp_path)
    with pytest.raises(CoarsefineError, match=message):
        formats.read(tmp_path, None)


def test_series_without_targets_are_named_in_the_refusal(tmp_path):
    write_series(tmp_path / "scan", scan())
    with pytest.raises(CoarsefineError, match="scan is a DICOM series"):
        read(tmp_path)


def test_files_of_separate_series_are_images(tmp_path):
    for n, cells in enumerate(scan()[:6]):
        write_slice(tmp_path / "ab"[n // 3] / f"{n}.dcm", cells, f"1.{n}", (0, 0, n), 1 + n / 2)
    due = scan()[:6] * (1 + np.arange(6) / 2)[:, None, None]
    np.testing.assert_array_equal(read(tmp_path, val_fraction=0).train[0][:, 0], due)


@pytest.mark.parametrize(("name", "part"), [("a.mhd", "a.raw"), ("series", "series/3.dcm")])
def test_the_cache_notices_a_change_in_a_file_that_only_holds_values(tmp_path, name, part):
    write_volume(tmp_path / "a.mhd", scan())
    write_series(tmp_path / "series", scan())
    store = Store(folder=tmp_path / "cache", disk_gb=1)
    assert store.remembered(key_of([tmp_path / name], "values"), lambda: 1) == 1
    with (tmp_path / part).open("ab") as file:
        file.write(b"\0\0")
    assert store.remembered(key_of([tmp_path / name], "values"), lambda: 2) == 2


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".nii.gz"])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_result_lies_where_its_oblique_input_does(tmp_path, suffix, channels):
    source = sitk.GetImageFromArray(scan())
    source.SetDirection(sitk.Euler3DTransform((0, 0, 0), 1.4, 0.2, -2).GetMatrix())
    source.SetSpacing((1, 2, 3))
    source.SetOrigin((4, 5, 6))
    sitk.WriteImage(source, path := tmp_path / "a.nrrd")
    formats.write(
        out := tmp_path / f"b{suffix}", formats.read(path, None).repeat(channels, 0), path
    )
    found = sitk.ReadImage(out)
    if channels > 1:
        found = found[..., 1] if "nii" in suffix else sitk.VectorIndexSelectionCast(found, 1)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(found), scan())
    for index in (0, 0, 0), (11, 2, 6):
        places = [one.TransformIndexToPhysicalPoint(index) for one in (found, source)]
        np.testing.assert_allclose(*places, atol=1e-4)


def test_nnunet_s_layout_in_metaimage(run, tmp_path):
    for n in range(4):
        for channel in range(2):
            write_volume(tmp_path / f"d/imagesTr/c{n}_000{channel}.mhd", scan(n) + channel)
        write_volume(tmp_path / f"d/labelsTr/c{n}.mhd", mask_of(scan(n)))
    inputs, masks = read(tmp_path / "d", val_fraction=0).train
    assert (inputs[:, 1] == inputs[:, 0] + 1).all() and (masks == (inputs[:, 0] > 0)).all()
    run(f"train d {QUICK} --out r")
    run("predict r d/imagesTr --out p")
    found = sitk.ReadImage("p/c2.mha")
    assert (found.GetSize(), found.GetOrigin()) == ((12, 10, 7), (5, -8, 0))


@pytest.mark.parametrize("series", ["dicom", "."])
def test_a_series_with_its_mask_in_a_folder_for_each_case(run, tmp_path, series):
    for n in range(4):
        write_series(tmp_path / f"d/case{n}" / series, scan(n))
        write_volume(tmp_path / f"d/case{n}/seg.nrrd", mask_of(scan(n)))
    inputs, masks = read(tmp_path / "d", val_fraction=0).train
    assert len(masks) == 4 and (masks == (inputs[:, 0] > 0)).all()
    run(f"train d {QUICK} --out r")
    assert "Wrote 4" in run("predict r d --out p")
    found = nib.load("p/case1/dicom.nii.gz" if series == "dicom" else "p/case1.nii.gz")
    assert found.shape == (12, 10, 7)
    np.testing.assert_allclose(found.affine, AFFINE)


def cases_with_channels(root):
    for n in range(4):
        for offset, name in enumerate(["flair", "t1", "t1ce"]):
            write_volume(root / f"Brain_{n}/Brain_{n}_{name}.nii.gz", scan(n) + offset)
        write_volume(root / f"Brain_{n}/Brain_{n}_seg.nii.gz", mask_of(scan(n)))
    return root


def test_the_files_of_a_case_are_its_channels(run, tmp_path):
    inputs = read(cases_with_channels(tmp_path / "d"), val_fraction=0).train[0]
    assert ((inputs - inputs[:, :1]).mean((0, 2, 3, 4)) == [0, 1, 2]).all()
    inputs = read(tmp_path / "d", val_fraction=0, channel_names=["t1ce", "t1"]).train[0]
    assert (inputs[:, 0] == inputs[:, 1] + 1).all() and inputs.shape[1] == 2
    assert "flair, t1, t1ce" in run("inspect d")
    run(f"train d {QUICK} --out r")
    assert "1 samples" in run("evaluate r d")
    run("predict r d --out p")
    assert nib.load("p/Brain_3.nii.gz").shape == (12, 10, 7)
    (tmp_path / "d/Brain_3/Brain_3_t1.nii.gz").rename("d/Brain_3/Brain_3_t2.nii.gz")
    assert "one file for the channel t1" in run("predict r d --out q", status=2)
    assert "flair, t1ce, t2" in run("inspect d", status=2)


def test_a_second_annotation_is_no_channel(tmp_path):
    for n in range(4):
        write_volume(tmp_path / f"Brain_{n}/Brain_{n}_rater2.nii.gz", mask_of(scan(n)))
    with pytest.raises(CoarsefineError, match=r"further mask.*--channel-names flair t1 t1ce\."):
        read(cases_with_channels(tmp_path))


def test_a_table_may_name_the_folder_of_each_case(tmp_path):
    for n in range(4):
        write_series(tmp_path / f"one/patient{n}/study/1.2.{n}", scan(n))
        for offset, name in enumerate(["t1", "t2"]):
            write_volume(tmp_path / f"two/patient{n}/{name}.nrrd", scan(n) + offset)
    rows = "".join(f"patient{n},{'ab'[n % 2]}\n" for n in range(4))
    for name in ("one", "two"):
        (tmp_path / name / "labels.csv").write_text(f"case,label\n{rows}")
    one, two = (read(tmp_path / name, val_fraction=0).train for name in ("one", "two"))
    assert one[1].tolist() == two[1].tolist() == [0, 1, 0, 1]
    np.testing.assert_array_equal(two[0], np.concatenate([one[0], one[0] + 1], 1))


def test_lone_dicom_images_take_masks_as_png(run, tmp_path):
    for n in range(4):
        write_slice(tmp_path / f"d/images/{n}.dcm", scan(n)[0], f"1.{n}")
        save(tmp_path / f"d/masks/{n}.png", mask_of(scan(n)[0]))
    run(f"train d {QUICK} --out r")
    run("predict r d/images --out p")
    assert formats.header(tmp_path / "p/0.png", None).grid == (10, 12)


def test_a_class_that_looks_like_one_series_is_not_dropped(run, tmp_path):
    rows = ["file,label"]
    for name in "abc":
        for n, cells in enumerate(scan()):
            series = "1.2" if name == "c" else f"1.2.{n}"
            write_slice(tmp_path / f"d/{name}/{n}.dcm", cells, series, (0, 0, n))
            rows.append(f"{name}/{n}.dcm,{name}")
    with pytest.raises(CoarsefineError, match=r"c would be left out.*CSV table"):
        read(tmp_path / "d")
    (tmp_path / "d/labels.csv").write_text("\n".join(rows))
    run(f"train {tmp_path}/d/labels.csv {QUICK} --out r")
    assert "Wrote 7 " in run(f"predict r {tmp_path}/d/c --out c.csv")
    assert "Wrote 21 " in run(f"predict r {tmp_path}/d --out all.csv")


@pytest.mark.filterwarnings("ignore:.*files were not read")
@pytest.mark.parametrize("folders", [{"a": "a", "b": "b"}, {"images": "masks"}])
def test_slices_that_have_pictures_are_images(tmp_path, folders):
    for slices, pictures in folders.items():
        for n, cells in enumerate(scan()):
            write_slice(tmp_path / f"{slices}/{n}.dcm", cells, position=(0, 0, n))
            save(tmp_path / f"{pictures}/{n}.png", mask_of(cells))
    assert read(tmp_path, val_fraction=0).train[0].shape == (7 * len(folders), 1, 10, 12)


def test_one_case_is_predicted_from_its_folder_or_from_one_of_its_files(run, tmp_path):
    for n in range(4):
        for name, cells in ("t1", scan(n)), ("t2", scan(n + 4)), ("seg", mask_of(scan(n))):
            write_volume(tmp_path / f"d/case{n}/case{n}_{name}.nii.gz", cells)
    run(f"train {tmp_path}/d {QUICK} --out r")
    for given, out in ("", "all"), ("case0", "a.nii.gz"), ("case0/case0_t2.nii.gz", "b.nii.gz"):
        run(f"predict r {tmp_path}/d/{given} --probabilities --out {out}")
    for name in "a.nii.gz", "b.nii.gz":
        np.testing.assert_array_equal(nib.load(name).dataobj, nib.load("all/case0.nii.gz").dataobj)
