"""The simulators, against colossus, closed forms and a tight ODE solve."""

import h5py
import numpy as np
import pytest
import torch
from colossus.cosmology import cosmology as colossus
from scipy.integrate import solve_ivp

from coarsefine.cli.main import main
from coarsefine.config.reading import ReadOptions
from coarsefine.data.store import Store
from coarsefine.io.loading import load
from coarsefine.simulate import cosmology, linear, neuron
from coarsefine.simulate.linear import Cosmology

UNIVERSES = [(0.3, 0.8, 0.96, 0.7), (0.21, 1.04, 0.68, 0.49), (0.39, 0.56, 1.24, 0.91)]


def reference(omega_m, sigma_8, n_s, h):
    options = {"Om0": omega_m, "sigma8": sigma_8, "ns": n_s, "H0": 100 * h, "relspecies": False}
    return colossus.Cosmology("test", Ob0=linear.OMEGA_BARYON, persistence="", **options)


@pytest.mark.parametrize("parameters", UNIVERSES)
def test_linear_spectrum_and_growth(parameters):
    ours, theirs, k = Cosmology(*parameters), reference(*parameters), np.logspace(-2.5, 0.5, 30)
    expected = theirs.matterPowerSpectrum(k, model="eisenstein98_zb")
    np.testing.assert_allclose(ours.power(k), expected, rtol=0.003)
    for redshift in cosmology.REDSHIFTS:
        assert ours.growth(redshift) == pytest.approx(theirs.growthFactor(redshift), rel=1e-3)


def test_the_counts_have_the_linear_spectrum_on_large_scales():
    edge, box, parameters = 16, 1024.0, UNIVERSES[0]
    theirs, rng = reference(*parameters), np.random.default_rng(0)
    boxes = np.array(
        [cosmology.universe(Cosmology(*parameters), edge, box, rng) for _ in range(40)]
    )
    np.testing.assert_allclose(boxes.mean((1, 2, 3)), 8, rtol=1e-5)
    power = (np.abs(np.fft.fftn(boxes / 8, axes=(1, 2, 3))) ** 2).mean(0) * box**3 / edge**6
    waves = np.stack(np.meshgrid(*[np.fft.fftfreq(edge)] * 3, indexing="ij"))
    radius = np.linalg.norm(waves, axis=0)
    large = (radius > 0) & (radius < 0.2)
    expected = theirs.matterPowerSpectrum(
        2 * np.pi * edge / box * radius[large], model="eisenstein98_zb"
    )
    expected *= np.sinc(waves).prod(0)[large] ** 4  # Sharing among cells smooths the field.
    growth = theirs.growthFactor(np.array(cosmology.REDSHIFTS))
    np.testing.assert_allclose((power[large] / expected[:, None]).mean(0), growth**2, rtol=0.06)


def test_displacements_of_two_crossed_waves():
    line = torch.arange(16) * 2 * torch.pi / 16
    x, y, _ = torch.meshgrid(line, line, line, indexing="ij")
    first, second = cosmology.displacements(torch.fft.rfftn(x.cos() + y.cos()), 2 * torch.pi)
    torch.testing.assert_close(first, torch.stack([-x.sin(), -y.sin(), 0 * x]))
    # Its divergence is the product of the two waves.
    expected = torch.stack([x.sin() * y.cos(), x.cos() * y.sin(), 0 * x]) / 2
    torch.testing.assert_close(second, expected)


def test_two_crossed_waves_couple_as_second_order_perturbation_theory_says(monkeypatch):
    """Their product has twice the kernel F2, which is 5/7 at a right angle. First order gives 1."""

    def waves(edge):
        line = ((torch.arange(edge) + 0.5) * 2 * torch.pi / edge).cos()
        return torch.meshgrid(line, line, line, indexing="ij")[:2]

    def crossed(_, size, box, rng):
        return torch.fft.rfftn(0.05 * sum(waves(size)))

    monkeypatch.setattr(cosmology, "linear_field", crossed)
    counts = cosmology.universe(Cosmology(*UNIVERSES[0]), 16, 256.0, None)
    contrast, (x, y) = torch.from_numpy(counts[..., 0]) / 8 - 1, waves(16)
    a, b, both = (float((contrast * w).sum() / w.square().sum()) for w in (x, y, x * y))
    assert both / (a * b) == pytest.approx(10 / 7, rel=0.03)


def test_a_particle_is_shared_by_distance_across_the_border():
    counts = cosmology.deposit(torch.tensor([[0.25], [1.5], [6.5]]), 4)
    assert (counts[0, 1, 2], counts[3, 1, 2], counts.sum()) == (0.75, 0.25, 1)


def hodgkin_huxley(_, state, g, current):
    """In the 1952 paper's terms, with voltages from rest."""
    v, m, h, n = state.reshape(4, 4)
    u = v + 65
    flow = g[12:] * np.diff(v)
    dv = -g[:4] * m**3 * h * (v - 50) - g[4:8] * n**4 * (v + 77) - g[8:12] * (v + 54.3)
    dv += np.append(flow, 0) - np.insert(flow, 0, 0) + [0, current, 0, 0]
    dm = 0.1 * (25 - u) / np.expm1((25 - u) / 10) * (1 - m) - 4 * np.exp(-u / 18) * m
    dh = 0.07 * np.exp(-u / 20) * (1 - h) - h / (np.exp((30 - u) / 10) + 1)
    dn = 0.01 * (10 - u) / np.expm1((10 - u) / 10) * (1 - n) - 0.125 * np.exp(-u / 80) * n
    return np.concatenate([dv, 3 * dm, 3 * dh, 3 * dn])


def spike_times(trace, bin_width):
    before = np.flatnonzero((trace[:-1] < -20) & (trace[1:] >= -20))
    return bin_width * (before + (-20 - trace[before]) / (trace[before + 1] - trace[before]))


@pytest.mark.parametrize(("seed", "rate"), [(0, 4000), (1, 8000)])
def test_spike_times(seed, rate):
    g = neuron.physical(np.random.default_rng(seed).uniform(-1, 1, 15))
    bin_width = 1000 / rate
    current = neuron.stimulus(rate)[: round(60 / bin_width)]
    states = [np.repeat([-65, 0.052932, 0.596121, 0.317677], 4)]
    for injected in current:
        options = {"args": (g, injected), "rtol": 1e-9, "atol": 1e-9, "method": "DOP853"}
        states.append(solve_ivp(hodgkin_huxley, (0, bin_width), states[-1], **options).y[:, -1])
    expected, ours = np.array(states)[1:, :4], neuron.voltages(g[None], current, rate)[0]
    assert len(spike_times(expected[:, 0], bin_width)) >= 3
    for probe in range(4):
        times = [spike_times(traces[:, probe], bin_width) for traces in (ours, expected)]
        shifts = np.abs(np.subtract(*times))
        assert np.median(shifts) < 0.1
        assert shifts.max() < 0.3  # A spike that barely starts is sensitive to the step.
    finer = [neuron.voltages(g[None], current, rate, step)[0] for step in (0.00625, 0.003125)]
    errors = [np.abs(traces - expected).max() for traces in finer]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.2)


def simulate(kind, path, *options):
    return main(["simulate", kind, "--out", str(path), *map(str, options)])


def test_boxes_are_seeded_and_in_the_published_layout(tmp_path):
    for name, count, seed in (("a", 6, 0), ("b", 3, 0), ("c", 3, 1)):
        assert not simulate(
            "cosmology", tmp_path / f"{name}.h5", "--edge", 8, "--samples", count, "--seed", seed
        )
    with (
        h5py.File(tmp_path / "a.h5") as a,
        h5py.File(tmp_path / "b.h5") as b,
        h5py.File(tmp_path / "c.h5") as c,
    ):
        assert (a["3Dmap"].shape, a["3Dmap"].dtype) == ((6, 8, 8, 8, 4), np.int16)
        assert np.array_equal(a["3Dmap"][:3], b["3Dmap"]) and not np.array_equal(
            b["3Dmap"], c["3Dmap"]
        )
    data = load(tmp_path / "a.h5", ReadOptions(), Store()).description
    assert (data.input_shape, data.target_names) == ([4, 8, 8, 8], list(cosmology.NAMES))


def test_traces_are_standardised_and_in_the_published_layout(tmp_path):
    assert simulate("neuron", tmp_path / "a.h5", "--samples", 20, "--sampling-rate", 8000) == 0
    with h5py.File(tmp_path / "a.h5") as file:
        assert file.attrs["sampling_rate"] == 8000
        assert np.array_equal(file["stimulus"], neuron.stimulus(8000))
    loaded = load(tmp_path / "a.h5", ReadOptions(), Store())
    assert (loaded.train[0].shape, loaded.val[1].shape) == ((16, 4, 1600), (2, 15))
    np.testing.assert_allclose(loaded.description.input_mean, 0, atol=0.15)
    np.testing.assert_allclose(loaded.description.input_std, 1, atol=0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cosmos", "new.h5"), "Did you mean 'cosmology'"),
        (("neuron", "new.h5", "--edge", 8), "--edge is not an option"),
        (("neuron", "new.h5", "--sampling-rate", 8), "For 8 kHz, give 8000"),
        (("cosmology", "new.h5", "--sampling-rate", 8000), "--sampling-rate is not an option"),
        (("cosmology", "new.h5", "--samples", 0), "samples must be"),
        (("cosmology", "new.npz"), "ends in .h5"),
        (("cosmology", "old.h5"), "--overwrite"),
    ],
)
def test_bad_options(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.h5").write_text("kept")
    assert simulate(*arguments) == 2
    assert message in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]
