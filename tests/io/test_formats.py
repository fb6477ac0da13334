"""Images, volumes and recordings as people have them."""

import struct
import sys
import zlib

import imagecodecs
import nibabel as nib
import numpy as np
import pytest
import soundfile
import tifffile
from helpers import class_folders, read, waves
from PIL import Image, ImageOps

from coarsefine import CoarsefineError, CoarsefineWarning
from coarsefine.io import formats
from coarsefine.io.formats.images import upright

RNG = np.random.default_rng(0)
DEEP = RNG.integers(0, 2**16, (5, 10, 12)).astype(np.uint16)
LAST = np.moveaxis(DEEP, 0, -1)


@pytest.mark.parametrize(
    ("cells", "options", "due"),
    [
        (LAST[..., :3], {"photometric": "rgb", "compression": "lzw"}, DEEP[:3]),
        (LAST[..., :4], {"photometric": "rgb", "extrasamples": ["unassalpha"]}, DEEP[:4]),
        (DEEP[0].astype("f4"), {"byteorder": ">", "compression": "zlib"}, DEEP[:1].astype("f4")),
        (LAST[..., :4], {"photometric": "rgb", "extrasamples": ["unspecified"]}, DEEP[:4]),
        (DEEP[:3], {"photometric": "rgb", "planarconfig": "separate", "byteorder": ">"}, DEEP[:3]),
        (LAST, {"photometric": "minisblack", "planarconfig": "contig", "tile": (16, 16)}, DEEP),
        (DEEP, {"imagej": True, "metadata": {"axes": "CYX"}}, DEEP),
        (DEEP[:2], {"imagej": True, "metadata": {"axes": "ZYX"}}, DEEP[None, :2]),
        (DEEP, {"compression": "zlib", "bigtiff": True}, DEEP[None]),
        (DEEP[0] / 7, {}, DEEP[:1] / 7),
        (DEEP[0].astype("f4") / 7, {}, DEEP[:1].astype("f4") / 7),
        (DEEP[0].astype(np.int16), {}, DEEP[:1].astype(np.int16)),
        (DEEP[0].astype(np.int8), {}, DEEP[:1].astype(np.int8)),
        (DEEP[0], {"byteorder": ">"}, DEEP[:1]),
    ],
)
def test_tiff_files_keep_every_value(tmp_path, cells, options, due):
    tifffile.imwrite(file := tmp_path / "a.TIF", cells, **options)
    header, found = formats.header(file, None), formats.read(file, None)
    np.testing.assert_array_equal(found, due)
    assert (header.channels, *header.grid) == due.shape
    assert np.dtype(header.dtype) == due.dtype


def test_a_few_pages_may_be_channels_or_slices(tmp_path):
    first, *rest = map(Image.fromarray, DEEP[:3])
    first.save(file := tmp_path / "a.tif", save_all=True, append_images=rest)
    with pytest.raises(CoarsefineError, match=r"3 pages.*--channel-axis"):
        formats.read(file, None)
    assert np.array_equal(formats.read(file, "first"), DEEP[:3])
    assert np.array_equal(formats.read(file, "none"), DEEP[None, :3])


def test_a_thumbnail_is_no_page(tmp_path):
    with tifffile.TiffWriter(file := tmp_path / "a.tif") as writer:
        writer.write(DEEP[0])
        writer.write(DEEP[0, ::3, ::3], subfiletype=1)
    assert np.array_equal(formats.read(file, None), DEEP[:1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_rotation_agrees_with_pillow(orientation):
    image = Image.fromarray(DEEP[0])
    image.getexif()[274] = orientation
    assert np.array_equal(upright(DEEP[0], orientation), ImageOps.exif_transpose(image))


def test_sixteen_bit_colour_png(tmp_path, monkeypatch):
    (file := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(LAST[..., :3].copy()))
    assert np.array_equal(formats.read(file, None), DEEP[:3])
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(CoarsefineError, match="pip install imagecodecs"):
        formats.read(file, None)


def test_printing_colours_become_rgb(tmp_path):
    image = Image.open(class_folders(tmp_path) / "dark/0.png")
    image.convert("CMYK").save(tmp_path / "dark/0b.tif")
    inputs = read(tmp_path, val_fraction=0).train[0]
    assert np.array_equal(inputs[0], inputs[1])


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    content = bytearray((file := class_folders(tmp_path) / "dark/0.png").read_bytes())
    content[16:24] = struct.pack(">II", 10**5, 10**5)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(CoarsefineError, match="10,000,000,000 cells, and the limit"):
        read(tmp_path)


def test_files_that_would_lose_values_are_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 2 2 4095\n" + bytes(24))
    tifffile.imwrite(tmp_path / "b.tif", LAST[..., :4], photometric="separated")
    tifffile.imwrite(tmp_path / "c.tif", DEEP[0], photometric="miniswhite")
    first, second = (Image.new("L", (4, 4), value) for value in (0, 9))
    first.save(tmp_path / "d.gif", save_all=True, append_images=[second])
    for file in tmp_path.iterdir():
        with pytest.raises(CoarsefineError, match=file.name):
            formats.read(file, None)


def scans(root, gain=1):
    """Volumes of differing shapes, whose label is where they are bright."""
    for number in range(6):
        cells = waves(1, (12 + number % 3, 14, 10 + number % 2), number)[0, 0].numpy()
        affine = nib.affines.from_matvec(np.diag([1.0, 1.25, 1.0]), [3, -5, number])
        values = (100 * cells + 100) * (gain if number == 0 else 1)
        for side, content in (("imagesTr", values), ("labelsTr", (cells > 0).astype(np.uint8))):
            (root / side).mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(content, affine), root / side / f"scan.{number}.nii.gz")
    return root


def turn(file, axes=((2, -1), (0, 1), (1, -1))):
    nib.save(nib.load(file).as_reoriented(np.array(axes)), file)


def test_volumes_are_padded_with_unlabelled_cells_however_they_are_turned(tmp_path):
    data = read(scans(tmp_path), val_fraction=0, size=[14, 14, 11])
    inputs, labels = data.train
    assert (inputs.shape, data.description.task.ignore_index) == ((6, 1, 14, 14, 11), 255)
    assert (labels[0] != 255).sum() == 12 * 14 * 10
    assert np.array_equal(inputs[:, 0] > 100, labels == 1)
    turn(tmp_path / "imagesTr/scan.1.nii.gz")
    turn(tmp_path / "labelsTr/scan.2.nii.gz", ((0, -1), (1, 1), (2, 1)))
    np.testing.assert_equal(read(tmp_path, val_fraction=0, size=[14, 14, 11]).train, data.train)


def test_a_mask_that_lies_elsewhere_is_refused(tmp_path):
    file = scans(tmp_path) / "labelsTr/scan.3.nii.gz"
    nib.save(nib.Nifti1Image(np.asarray(nib.load(file).dataobj), np.eye(4)), file)
    with pytest.raises(CoarsefineError, match=r"scan\.3.*another affine"):
        read(tmp_path)


def test_scans_in_other_units_are_standardised_one_by_one(tmp_path):
    due = read(scans(tmp_path / "a"), val_fraction=0, own_scale=True).train[0][0]
    with pytest.warns(CoarsefineWarning, match="standardised by itself"):
        found = read(scans(tmp_path / "b", gain=1000), val_fraction=0).train[0][0]
    np.testing.assert_allclose(found, due, atol=1e-4)


def test_predicted_volumes_keep_their_shape_and_affine(run, tmp_path):
    scans(tmp_path / "d")
    for side in ("imagesTr", "labelsTr"):
        turn(tmp_path / f"d/{side}/scan.0.nii.gz")
    run("train d --steps 40 --lr 1e-2 --method plain --evaluations 1 --out r")
    run("predict r d/imagesTr --out p")
    assert "1 samples" in run("evaluate r d")
    for number in (0, 5):
        found, due = (nib.load(f"{side}/scan.{number}.nii.gz") for side in ("p", "d/labelsTr"))
        np.testing.assert_allclose(found.affine, due.affine)
        assert (np.asarray(found.dataobj) == np.asarray(due.dataobj)).mean() > 0.9


def test_a_finer_volume_covers_the_same_space(tmp_path):
    turn(file := scans(tmp_path) / "imagesTr/scan.0.nii.gz")
    fine = formats.read(file, None).repeat(2, 1).repeat(2, 2).repeat(2, 3)
    formats.write(tmp_path / "fine.nii", fine, file)
    coarse, found = nib.load(file), nib.load(tmp_path / "fine.nii")
    assert np.array_equal(found.get_fdata()[::2, ::2, ::2], coarse.get_fdata())
    corner = [-0.5, -0.5, -0.5, 1]
    np.testing.assert_allclose(found.affine @ corner, coarse.affine @ corner, atol=1e-5)


def tones(root):
    for name, pitch in (("bass", 0.05), ("flute", 0.9)):
        (root / name).mkdir(parents=True)
        for number, subtype in enumerate(["PCM_16", "PCM_24", "FLOAT", "PCM_U8"]):
            signal = 0.5 * np.sin(pitch * np.arange(300 + 40 * number))
            soundfile.write(root / name / f"{number}.WAV", signal, 8000, subtype, format="WAV")
    return root


def test_recordings_of_any_length_and_encoding(run, tmp_path):
    inputs = read(tones(tmp_path / "d"), val_fraction=0).train[0]
    assert inputs.shape == (8, 1, 420)
    np.testing.assert_allclose(
        inputs[4:, 0, :300], [0.5 * np.sin(0.9 * np.arange(300))] * 4, atol=0.01
    )
    assert not inputs[0, 0, 300:].any()
    run("train d --steps 40 --method plain --evaluations 1 --out r")
    run("predict r d/bass --out p.csv")
    assert (tmp_path / "p.csv").read_text().count(",bass,") == 4
    soundfile.write("d/bass/9.wav", np.zeros(300), 16000)
    assert "Wrote 1" in run("predict r d/bass/9.wav --out q.csv")


def test_one_long_recording_does_not_set_the_size_of_all(tmp_path):
    soundfile.write(tones(tmp_path) / "bass/long.wav", np.zeros(90000), 8000)
    with pytest.warns(CoarsefineWarning, match=r"1 files are cropped to 420.*long\.wav"):
        assert read(tmp_path).description.input_shape == [1, 420]
    with pytest.warns(CoarsefineWarning, match="3 files are cropped"):
        assert read(tmp_path, size=[380]).description.input_shape == [1, 380]


def test_a_restored_recording_keeps_its_rate_and_encoding(run, tmp_path):
    run(f"train {tones(tmp_path / 'd')}/bass --task denoise --steps 3 --evaluations 1 --out r")
    run("predict r d/bass/1.WAV --out p.wav")
    found = soundfile.info("p.wav")
    assert (found.samplerate, found.subtype, found.frames) == (8000, "PCM_24", 340)
