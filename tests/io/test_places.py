"""GeoTIFF, OME-TIFF and OME-Zarr: masks of missing cells, and where a prediction lies."""

from contextlib import nullcontext

import numpy as np
import pytest
import tifffile
import zarr
from helpers import picture, read

from coarsefine import CoarsefineError, CoarsefineWarning
from coarsefine.io import formats

QUICK = "--steps 1 --method plain --evaluations 1 --model-options.widths=[2,4]"
NORTH_UP = [(33550, "d", 3, (10, 20, 0), True), (33922, "d", 6, (0, 0, 0, 500, 900, 0), True)]
TURNED = [(34264, "d", 16, (8, 6, 0, 500, 6, -8, 0, 900, *[0] * 7, 1), True)]


def geo_keys(raster_type=1):
    return [(34735, "H", 12, (1, 1, 0, 2, 1025, 0, 1, raster_type, 3072, 0, 1, 32633), True)]


def write_geotiff(path, cells, valid=None, tags=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        file.write(cells, metadata=None, extratags=tags or NORTH_UP + geo_keys(), **options)
        if valid is not None:
            file.write(valid, subfiletype=4, photometric="mask", metadata=None)


def corners(path):
    """Return where a GeoTIFF's first and last corners lie, by the standard's formulas."""
    with tifffile.TiffFile(path) as file:
        page, geo = file.pages.first, file.geotiff_metadata
    assert geo["ProjectedCSTypeGeoKey"] == 32633
    ends = (
        np.array([[0, 0], [page.imagewidth, page.imagelength]])
        - (geo["GTRasterTypeGeoKey"] - 1) / 2
    )
    if "ModelTransformation" in geo:
        return (np.c_[ends, [0, 0], [1, 1]] @ np.transpose(geo["ModelTransformation"]))[:, :2]
    tie, scale = geo["ModelTiepoint"], geo["ModelPixelScale"]
    return tie[3:5] + (ends - tie[:2]) * [scale[0], -scale[1]]


@pytest.mark.parametrize("tags", [NORTH_UP, TURNED])
@pytest.mark.parametrize(("raster_type", "scale", "channels"), [(1, 1, 1), (1, 2, 3), (2, 3, 5)])
def test_a_result_covers_the_ground_of_its_geotiff(tmp_path, tags, raster_type, scale, channels):
    write_geotiff(source := tmp_path / "a.tif", picture((6, 8)), tags=tags + geo_keys(raster_type))
    cells = np.random.default_rng(0).random((channels, 6 * scale, 8 * scale), np.float32)
    formats.write(result := tmp_path / "b.tif", cells, source)
    np.testing.assert_allclose(corners(result), corners(source))
    np.testing.assert_array_equal(formats.read(result, None), cells)
    with tifffile.TiffFile(result) as file:
        assert len(file.pages) == 1  # GDAL reads only the first as the image's bands.


@pytest.mark.parametrize("options", [{}, {"tile": (16, 16)}])
def test_an_internal_mask_marks_missing_cells(tmp_path, options):
    valid = np.arange(32) < np.full((32, 1), 24)
    for n in range(4):
        cells = picture((32, 32), n, colour=True)
        write_geotiff(tmp_path / f"images/{n}.tif", cells, valid, **options)
        write_geotiff(tmp_path / f"masks/{n}.tif", (cells[..., 0] > 128).view("u1"), valid.T)
    found = read(tmp_path, val_fraction=0, patch=[16])
    inputs, labels = (column.samples[3][..., 8:, 4:] for column in found.train)
    due = np.where(valid, np.moveaxis(cells, -1, 0), np.nan)
    np.testing.assert_array_equal(inputs, due[..., 8:, 4:])
    assert np.array_equal(labels == found.description.task.ignore_index, ~(valid & valid.T)[8:, 4:])


def write_ome(path, cells, size, unit="µm"):
    sizes = {f"PhysicalSize{axis}": edge for axis, edge in zip("XYZ", size, strict=False)}
    units = {f"{name}Unit": unit for name in sizes}
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, cells, metadata={"axes": "ZYX"[-cells.ndim :], **sizes, **units})


def test_training_and_predictions_respect_the_cells_of_an_ome_tiff(run, tmp_path):
    for n in range(4):
        cells = np.stack([picture((12, 16), n)] * 6)
        cells, size = (
            (
                cells.repeat(2, 2),
                (250, 400, 2000),
            )
            if n == 3
            else (cells, (0.5, 0.4, 2))
        )
        for side, values in ("images", cells), ("masks", (cells > 128).view("u1")):
            write_ome(tmp_path / f"d/{side}/{n}.ome.tif", values, size, "nm" if n == 3 else "µm")
    with pytest.warns(CoarsefineWarning, match="1 of 4 files are resampled"):
        data = read(tmp_path / "d").description
    assert data.input_shape == [1, 6, 12, 16]
    np.testing.assert_allclose(data.spacing, [2e-3, 4e-4, 5e-4])
    run(f"train d {QUICK} --out r")
    run("predict r d/images --out p")
    with tifffile.TiffFile("p/3.ome.tif") as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert file.series[0].shape == (6, 12, 32)
    assert [pixels[f"PhysicalSize{axis}"] for axis in "XYZ"] == [0.25, 0.4, 2]


def test_images_with_a_size_of_cell_are_padded_and_not_scaled(tmp_path):
    for n, edge in enumerate([8, 8, 8, 12]):
        write_ome(
            tmp_path / f"{'ab'[n % 2]}/{n}.ome.tif", np.full((edge, edge), 1 + n, "u1"), (1, 1)
        )
    found = read(tmp_path, val_fraction=0)
    assert (found.train[0] > 0).sum((1, 2, 3)).tolist() == [64, 64, 64, 144]
    again = read(tmp_path, val_fraction=0, **found.options)
    np.testing.assert_array_equal(again.train[0], found.train[0])


def write_bioformats2raw(path, cells, name="0"):
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": axis, "type": "space", "unit": "micrometer"} for axis in "zyx"]
    level = {
        "path": "0",
        "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 3, 2, 1]}],
    }
    root = zarr.open_group(path, mode="a", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    image = root.require_group(name)
    image.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]
    image.create_array("0", data=cells[None, None])


def test_ome_zarr_from_bioformats2raw(tmp_path):
    cells = np.stack([picture((12, 16), n) for n in range(5)])
    write_bioformats2raw(path := tmp_path / "a.ome.zarr", cells)
    write_bioformats2raw(path, (cells > 128).view("u1"), "0/labels/nuclei")
    inputs, labels = read(path, val_fraction=0).train
    assert np.array_equal(inputs[0, 0], cells) and np.array_equal(labels[0], cells > 128)
    formats.write(result := tmp_path / "a.ome.tif", labels[:1], path)
    assert formats.header(result, None).spacing == pytest.approx((3e-3, 2e-3, 1e-3))
    write_bioformats2raw(path, cells, "1")
    with pytest.raises(CoarsefineError, match=r"several images.*--series"):
        read(path)


@pytest.mark.parametrize(("top", "step", "fits"), [(80, -10, 1), (0, 10, 0), (90, -10, 0)])
def test_a_geotiff_mask_must_lie_where_its_image_does(tmp_path, top, step, fits):
    image = [(33550, "d", 3, (10, 10, 0)), (33922, "d", 6, (0, 0, 0, 500, 80, 0))]
    mask = [(34264, "d", 16, (10, 0, 0, 500, 0, step, 0, top, *[0] * 7, 1))]
    for side, tags in ("images", image), ("masks", mask):
        (tmp_path / side).mkdir()
        for n in range(2):
            tifffile.imwrite(
                tmp_path / f"{side}/{n}.tif", np.tri(8, k=n, dtype="u1"), extratags=tags
            )
    with nullcontext() if fits else pytest.raises(CoarsefineError, match="elsewhere on the map"):
        read(tmp_path, val_fraction=0)
