"""NetCDF files, whose variables are chosen by name."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
from helpers import read, waves

import coarsefine as cf
from coarsefine import CoarsefineError, CoarsefineWarning

QUICK = "--steps 1 --method plain --evaluations 1 --model-options.widths=[2,4]"
MAP = "time", "lat", "lon"
KEYS = {"input_key": "u,v,height", "target_key": "rain", "val_fraction": 0}


def weather():
    u, v, rain = waves(24, (10, 12))[:, 0].numpy().reshape(3, 8, 10, 12)
    days = np.datetime64("2001-01-01", "ns") + np.arange(8) * np.timedelta64(200, "D")
    return xr.Dataset(
        {
            "u": (MAP, u, {"grid_mapping": "crs"}),
            "v": (MAP, v),
            "rain": (MAP, rain),
            "height": (MAP[1:], u[0] * v[1]),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {"time": days, "lat": np.linspace(60, 51, 10), "lon": np.arange(12.0)},
    )


def test_variables_become_channels_however_they_are_stored(tmp_path):
    data = weather()
    due = np.stack([data.u, data.v, np.broadcast_to(data.height, data.u.shape)], 1)
    packing = {"v": {"dtype": "i2", "scale_factor": 1e-4, "add_offset": 0.5, "_FillValue": -32768}}
    data.isel(time=slice(4)).to_netcdf(tmp_path / "a.nc", format="NETCDF3_CLASSIC")
    turned = data.isel(time=slice(4, 7)).sortby("lat").transpose("lon", "time", "lat")
    turned.to_netcdf(tmp_path / "b.nc", encoding=packing)
    data.isel(time=7).to_netcdf(tmp_path / "c.nc")
    found = read(tmp_path, **KEYS)
    np.testing.assert_allclose(found.train[0][:], due, atol=1e-4)
    np.testing.assert_array_equal(found.train[1][:][:, 0], data.rain)
    assert found.description.target_names == ["rain"]


def test_levels_that_the_targets_lack_are_channels(tmp_path):
    data = weather()
    data["wind"] = xr.concat([data.u, data.v], "level").transpose("time", ...)
    data["wet"] = ("time", list("abababab"))
    data.to_netcdf(file := tmp_path / "a.nc")
    shapes = {"rain": [2, 10, 12], "wet": [1, 2, 10, 12]}
    for target, shape in shapes.items():
        assert read(file, input_key="wind", target_key=target).description.input_shape == shape
    assert read(file, input_key="u", target_key="wet").description.class_names == ["a", "b"]


def test_fill_values_are_missing_cells_and_unlabelled_ones(tmp_path):
    data = weather()
    data["kind"] = (data.rain > 0).astype("i1").where(data.lon > 0)
    data["u"] = data.u.where(data.lat < 60)
    encoding = {"u": {"_FillValue": -999.0}, "kind": {"dtype": "i1", "_FillValue": -1}}
    data.to_netcdf(file := tmp_path / "a.nc", encoding=encoding)
    with pytest.warns(CoarsefineWarning, match="missing cells"):
        found = read(file, input_key="u,v", target_key="kind", val_fraction=0)
    assert np.array_equal(np.isnan(found.train[0][:][:, 0]), data.u.isnull())
    assert (found.description.task.classes, found.description.task.ignore_index) == (2, -1)


def test_a_part_of_the_date_can_be_the_group(tmp_path):
    weather().to_netcdf(file := tmp_path / "a.nc")
    held = read(file, **KEYS | {"val_fraction": 0.5, "group": "time.year"}).record.val_rows
    years = weather().time.dt.year.values
    assert len(held) and not set(years[held]) & set(np.delete(years, held))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "holds: u, v, rain.*--input-key"),
        ({"input_key": "u,w", "target_key": "rain"}, "no w in"),
        ({"input_key": "u,rain", "target_key": "rain"}, "same variable"),
    ],
)
def test_wrong_variables_are_refused(tmp_path, keys, message):
    weather().to_netcdf(file := tmp_path / "a.nc")
    with pytest.raises(CoarsefineError, match=message):
        read(file, **keys)


def test_a_prediction_has_the_coordinates_of_its_input(run):
    weather().to_netcdf("a.nc")
    weather().drop_vars("rain").sortby("lat").to_netcdf("b.nc")
    run(f"train a.nc --input-key u,v --target-key rain {QUICK} --out r")
    assert "1 samples" in run("evaluate r a.nc")
    run("predict r b.nc --out p.nc")
    due = cf.load("r")(np.stack([weather().u, weather().v], 1))[:, 0].numpy()
    with netCDF4.Dataset("p.nc") as found, netCDF4.Dataset("b.nc") as given:
        assert (found["rain"].dimensions, found["rain"].grid_mapping) == (MAP, "crs")
        assert all(np.array_equal(found[name][:], given[name][:]) for name in MAP)
        assert found["time"].units == given["time"].units
        np.testing.assert_allclose(found["rain"][:, ::-1], due, atol=1e-5)


def test_a_file_that_runs_the_other_way_is_the_same_data(run):
    weather().to_netcdf("a.nc")
    weather().sortby("lat").transpose("time", "lon", "lat").to_netcdf("b.nc")
    run(f"train a.nc --input-key u --target-key rain {QUICK} --out r")
    run("predict r b.nc --out p.npy")
    due = cf.load("r")("a.nc").flip(2).transpose(2, 3)
    np.testing.assert_allclose(np.load("p.npy"), due, atol=1e-5)
    np.testing.assert_allclose(cf.load("r")("b.nc"), due, atol=1e-5)
    run("train b.nc --init-from r --steps 1 --method plain --out s")
    assert cf.load("s").trained.data.choices["dimensions"]["grid"] == ["-lat", "lon"]


@pytest.mark.filterwarnings("ignore:.*missing cells")
@pytest.mark.parametrize(
    ("dtype", "attributes", "bad"),
    [
        ("f4", {}, np.ma.masked),
        ("i2", {"scale_factor": 0.01}, np.ma.masked),
        ("f4", {"valid_range": np.float32([-50, 50])}, -999),
        ("i2", {"scale_factor": 0.01, "valid_max": np.int16(5000)}, 60),
    ],
)
def test_cells_that_netcdf4_masks_are_missing(tmp_path, dtype, attributes, bad):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        for name, size in zip(MAP, weather().u.shape, strict=True):
            file.createDimension(name, size)
        u, kind = file.createVariable("u", dtype, MAP), file.createVariable("kind", "i2", MAP)
        u.setncatts(attributes)
        u[:], kind[:, 1:] = weather().u.values, weather().u.values[:, 1:] > 0
        u[:, :, :2] = bad
        due, labels = u[:].filled(np.nan), kind[:].filled(-1)
    found = read(path, input_key="u", target_key="kind", val_fraction=0)
    assert np.isnan(due).any() and found.description.task.ignore_index == -1
    np.testing.assert_allclose(found.train[0][:][:, 0], due, atol=1e-5)
    np.testing.assert_array_equal(found.train[1][:][..., 2:], labels[..., 2:])


def test_channels_are_matched_by_their_coordinates(run):
    data = weather().assign_coords(level=[500, 700, 850])
    data["wind"] = xr.concat([data.u, data.v, data.u * 2], "level").transpose("time", ...)
    data.to_netcdf("a.nc")
    data.isel(level=[2, 0, 1]).to_netcdf("b.nc")
    data.assign_coords(level=[200, 250, 300]).to_netcdf("c.nc")
    run(f"train a.nc --input-key wind --target-key rain {QUICK} --out r")
    np.testing.assert_array_equal(cf.load("r")("a.nc"), cf.load("r")("b.nc"))
    with pytest.raises(CoarsefineError, match=r"200, 250, 300, but .* 500, 700, 850"):
        cf.load("r")("c.nc")
