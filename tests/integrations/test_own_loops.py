"""Coarse-to-fine in a hand-written loop, and under Lightning."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, dense, flat, pooled, waves
from lightning_module import Module
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import coarsefine as cf
from coarsefine.lightning import CoarseToFine

X, Y = bright_or_dark()
DATA = TensorDataset(X, Y)
lightning = pytest.mark.filterwarnings("ignore")


class FixedWidth(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.head = (
            nn.Conv2d(1, 2, 4, 4),
            nn.BatchNorm1d(128),
            nn.Linear(128, 2),
        )

    def forward(self, x):
        return self.head(self.norm(self.conv(x).view(-1, 128)))


def loop(model, optimizer, loader, epochs, between=lambda: None):
    edges = []
    for _ in range(epochs):
        model.train()
        for x, y in loader:
            edges.append(x.shape[-1])
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        between()
    return edges


@pytest.mark.parametrize("make", [pooled, flat, FixedWidth])
@pytest.mark.parametrize("cached", [True, False])
def test_a_loop_climbs_the_levels_and_has_a_whole_model_between_epochs(make, cached):
    model, scores = make(), []
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    given = DataLoader(DATA, 8, shuffle=True) if cached else DataLoader(DATA, 8, sampler=range(48))
    loader = cf.CoarseLoader(given, model, optimizer, epochs=8)

    def validate():
        assert {name: value.shape for name, value in model.state_dict().items()} == shapes
        assert all(state["exp_avg"].shape == p.shape for p, state in optimizer.state.items())
        scores.append((model.eval()(X).argmax(1) == Y).float().mean())

    edges = loop(model, optimizer, loader, 9, validate)
    assert edges == sorted(edges)
    assert sorted(set(edges)) == [8, 12, 16, 20, 24, 32]
    assert edges[47:] == [32] * 7
    assert scores[-1] == 1


def test_the_pause_between_epochs_changes_nothing():
    def trained(passes):
        model = flat()
        model[5].p = 0
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        loader = DataLoader(DATA, 8, sampler=list(range(48)) * (6 // passes))
        loop(model, optimizer, cf.CoarseLoader(loader, model, optimizer, epochs=passes), passes)
        return dict(model.named_parameters())

    assert_same(trained(6), trained(1))


def test_weights_loaded_between_epochs_are_the_ones_that_train_on():
    model = flat()
    optimizer = torch.optim.SGD(model.parameters(), 0)
    loader = cf.CoarseLoader(DataLoader(DATA, 8), model, optimizer, epochs=20)
    loop(model, optimizer, loader, 1)
    nn.init.constant_(model[-1].weight, 0.5)
    loop(model, optimizer, loader, 1)
    torch.testing.assert_close(model[-1].weight, torch.full((2, 256), 0.5))


def test_the_loaders_own_sampler_decides_the_batches():
    model, sampler = pooled(), DistributedSampler(DATA, 2, 1)
    given = DataLoader(DATA, 5, sampler=sampler)
    ours = cf.CoarseLoader(
        given, model, torch.optim.SGD(model.parameters()), epochs=1, method="plain"
    )
    ours.sampler.set_epoch(3)
    assert len(ours) == len(given)
    torch.testing.assert_close([list(batch) for batch in ours], list(given))


def test_batch_norm_is_calibrated_on_what_the_loop_gives_the_model():
    def mean_after(**options):
        model = nn.Sequential(nn.BatchNorm2d(1), *pooled())
        optimizer = torch.optim.SGD(model.parameters())
        for x, _ in cf.CoarseLoader(DataLoader(DATA, 8), model, optimizer, epochs=9, **options):
            model(x + 100)
        return model[0].running_mean.item()

    assert mean_after(preprocess=lambda x: x + 100) == pytest.approx(
        100 + X.mean().item(), abs=1e-3
    )
    with pytest.warns(cf.CoarsefineWarning, match="as preprocess"):
        assert mean_after() > 40


def test_a_loop_that_rescales_its_inputs_unannounced_moves_to_full_resolution():
    optimizer, edges = torch.optim.SGD((model := pooled()).parameters()), []
    with pytest.warns(cf.CoarsefineWarning, match="coarse levels are left out"):
        for x, _ in cf.CoarseLoader(DataLoader(DATA, 8), model, optimizer, epochs=9):
            model(x / 255)
            edges.append(x.shape[-1])
    assert edges[0] < X.shape[-1] and set(edges[1:]) == {X.shape[-1]}


def test_a_model_that_trains_in_eval_mode_keeps_its_statistics():
    optimizer = torch.optim.SGD((model := pooled().eval()).parameters())
    for x, _ in cf.CoarseLoader(DataLoader(DATA, 8), model, optimizer, epochs=9):
        model(x)
    assert not model[1].running_mean.any()


def test_label_maps_follow_and_leaving_early_restores_the_model():
    x, model = waves(), dense()
    data = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), 4)
    optimizer = torch.optim.SGD(model.parameters())
    inputs, targets = next(iter(cf.CoarseLoader(data, model, optimizer, epochs=9)))
    assert (inputs.shape, targets.shape) == ((4, 1, 8, 8), (4, 8, 8))
    optimizer = torch.optim.SGD((model := flat()).parameters())
    for inputs, _ in cf.CoarseLoader(
        DataLoader(DATA, 4), model, optimizer, epochs=9, first_epoch=1
    ):
        assert model(inputs).shape == (4, 2) and inputs.shape[-1] == 12
        break
    assert model[-1].in_features == 256


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "mrmf"}, "needs the loop of coarsefine.fit"),
        ({"loader": DATA}, "must be a DataLoader"),
        ({"optimizer": torch.optim.SGD}, "the loop's own optimizer"),
        ({"model": pooled(channels=3)}, "rejects a batch"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    given = {"loader": DataLoader(DATA, 8), "model": (model := pooled()), "epochs": 2}
    with pytest.raises(cf.CoarsefineError, match=message):
        cf.CoarseLoader(**{**given, "optimizer": torch.optim.SGD(model.parameters()), **change})


def trainer(folder, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(
        accelerator="cpu", default_root_dir=folder, callbacks=list(callbacks), **quiet, **options
    )


@lightning
@pytest.mark.parametrize("make", [flat, FixedWidth])
def test_lightning_validates_saves_and_resumes_at_full_size(tmp_path, make):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
    loaders, module = (DataLoader(DATA, 8), DataLoader(DATA, 48)), Module(make())
    trainer(tmp_path, CoarseToFine(), saver, max_epochs=8, val_check_interval=4).fit(
        module, *loaders
    )
    assert sorted(set(module.edges)) == [8, 12, 16, 20, 24, 32]
    assert module.scores[-1] == 1
    resumed = Module(make())
    trainer(tmp_path, CoarseToFine(), max_epochs=8).fit(
        resumed, *loaders, ckpt_path=tmp_path / "step=21.ckpt"
    )
    assert resumed.edges == module.edges[21:]
    assert resumed.scores[-1] == 1


@lightning
def test_lightning_trains_as_the_hand_written_loop_does(tmp_path):
    batches = [{"image": x, "label": y} for x, y in DataLoader(DATA, 8)]
    module, model = Module(flat(), keys := ("image", "label")), flat()
    module.net[5].p = model[5].p = 0
    trainer(tmp_path, CoarseToFine(keys=keys), max_epochs=5).fit(module, DataLoader(batches, None))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loader = DataLoader(DATA, 8, sampler=range(48))
    loop(model, optimizer, cf.CoarseLoader(loader, model, optimizer, epochs=5), 5)
    torch.testing.assert_close(list(module.parameters()), list(model.parameters()))
    assert torch.equal(torch.cat([batch["image"] for batch in batches]), X)


@lightning
def test_lightning_names_what_it_cannot_find(tmp_path):
    for options, message in [
        ({"keys": ("x", "y")}, "no inputs and"),
        ({"network": "n"}, "one of net"),
    ]:
        with pytest.raises(cf.CoarsefineError, match=message):
            trainer(tmp_path, CoarseToFine(**options), max_epochs=1).fit(
                Module(flat()), DataLoader(DATA)
            )


@pytest.mark.parametrize("highest", [1, 33])
def test_labels_are_the_loops_own_affair(highest):
    """The loop may renumber them, ignore some, and bring the scores to their grid."""
    masks = torch.tensor([0, highest, 255, 0]).repeat(8, 32, 8)
    model = nn.Conv2d(1, 2, 2, 2)
    loader = DataLoader(TensorDataset(X[:8], masks), 4)
    optimizer = torch.optim.SGD(model.parameters())
    assert len(list(cf.CoarseLoader(loader, model, optimizer, epochs=1, task="segment"))) == 2
    with pytest.raises(cf.CoarsefineError, match="denoise"):
        cf.CoarseLoader(loader, model, optimizer, epochs=1, task="denoise")


def test_a_loop_takes_steps_muon_and_an_average_of_a_flattened_model():
    average = torch.optim.swa_utils.AveragedModel(model := flat())
    optimizer, edges = cf.Muon(model.parameters()), set()
    loader = cf.CoarseLoader(DataLoader(DATA, 8), model, optimizer, steps=18, average=average)
    for _ in range(3):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            average.update_parameters(model)
            edges.add(x.shape[-1])
        assert average.module[-1].in_features == 256
    assert len(edges) == 6 and (average.eval()(X).argmax(1) == Y).all()


def test_auto_gives_up_a_grid_in_a_loop_that_shows_its_loss():
    checks = (torch.arange(32) % 2 * 2.0 - 1) * (2 * Y - 1).view(-1, 1, 1, 1)
    data = TensorDataset(waves(48) + 0.1 * checks, Y)
    optimizer = torch.optim.SGD((model := pooled()).parameters(), 0.0)
    options = {"method": "auto", "steps": 400, "loss": F.cross_entropy}
    loader = cf.CoarseLoader(DataLoader(data, 4), model, optimizer, **options)
    with pytest.warns(cf.CoarsefineWarning, match="taught nothing"):
        edges = [x.shape[-1] for _ in range(5) for x, _ in loader]
    assert max(edges[:50]) < 32 and set(edges[50:]) == {32}


class TwoInputs(nn.Conv2d):
    def forward(self, image, gain):
        return super().forward(image) * gain.view(-1, 1, 1, 1)


def test_a_loop_is_given_structured_batches():
    rows = [{"image": x, "gain": 2.0, "field": x, "mask": x[0] > 0} for x in X[:8]]
    optimizer = torch.optim.SGD((model := TwoInputs(1, 1, 1)).parameters())
    keys = ("image", "gain"), ("field", "mask")
    loader = cf.CoarseLoader(DataLoader(rows, 4), model, optimizer, epochs=9, keys=keys)
    (image, gain), (field, mask) = next(iter(loader))
    assert torch.equal(image, field) and (mask.shape, gain.shape) == ((4, 8, 8), (4,))


@lightning
def test_lightning_coarsens_extras_and_stops_early_only_at_full_size(tmp_path):
    class Weighted(Module):
        def training_step(self, batch):
            assert batch[2].shape[-2:] == batch[0].shape[-2:]
            self.log("flat", 1.0, on_epoch=True, on_step=False)
            return super().training_step(batch)

    stopping, module = pl.callbacks.EarlyStopping("flat", patience=2), Weighted(flat())
    callbacks = CoarseToFine("auto"), stopping, pl.callbacks.WeightAveraging()
    loader = DataLoader(TensorDataset(X, Y, X[:, 0].abs()), 8)
    trainer(tmp_path, *callbacks, max_epochs=30).fit(module, loader)
    assert max(module.edges[:18]) < 32 and module.edges[18:] == [32] * 4


@lightning
def test_lightning_with_an_average_inside_the_module_and_a_picture_in_the_batch(tmp_path):
    class WithAverage(Module):
        def __init__(self):
            super().__init__(flat())
            self.ema = torch.optim.swa_utils.AveragedModel(self.net)

        def forward(self, x):
            return self.net(x)

        def on_before_zero_grad(self, optimizer):
            self.ema.update_parameters(self.net)

    x, y = bright_or_dark(16)
    module, pictures = WithAverage(), torch.randint(255, x.shape, dtype=torch.uint8)
    loader = DataLoader(TensorDataset(x, y, pictures), 4)
    trainer(tmp_path, CoarseToFine(), max_epochs=3).fit(module, loader)
    assert module.edges[0] == 8 and module.ema(x).shape == (16, 2)


def test_a_third_of_the_windows_in_an_own_loop_lie_on_a_rare_class():
    labels = torch.zeros(6, 128, 128, dtype=torch.long)
    labels[:, 70:72, 30:32] = 1
    loader = DataLoader(TensorDataset(labels[:, None].float(), labels), 6)
    model = nn.Conv2d(1, 2, 3, padding=1)
    optimizer = torch.optim.SGD(model.parameters())
    [(_, windows)] = cf.CoarseLoader(loader, model, optimizer, epochs=1, method=cf.Windows(8))
    assert windows.shape == (6, 8, 8) and windows[::3].flatten(1).any(1).all()
