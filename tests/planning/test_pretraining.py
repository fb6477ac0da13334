"""Which models count as pretrained, and what follows from that."""

import pytest
import torch
from helpers import bright_or_dark, events, fit, pooled, stripes
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf
from coarsefine.models import RESTORERS
from coarsefine.surgery.weights import sign_of_training


class ChannelNorm(nn.Module):
    """A library's own class, as ConvNeXt has."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))


class LayerScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.full((8, 1, 1), 1e-6))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.RMSNorm(8), ChannelNorm(), LayerScale()]
)
def test_gains_that_have_moved_show_training_anywhere_in_a_model(layer):
    model = nn.Sequential(nn.Sequential(nn.Conv2d(1, 8, 3), layer), pooled())
    assert sign_of_training(model) is None
    for parameter in layer.parameters():
        parameter.data += 1e-3 * torch.randn_like(parameter)
    assert "the gains of 0.1" in sign_of_training(model)


def test_gains_that_were_drawn_at_random_show_nothing():
    as_in_pix2pix, as_in_repvgg = nn.InstanceNorm2d(8, affine=True), nn.BatchNorm2d(8)
    for parameter in as_in_pix2pix.weight, *as_in_repvgg.parameters():
        nn.init.normal_(parameter, 1, 0.02)
    assert sign_of_training(nn.Sequential(as_in_pix2pix, as_in_repvgg)) is None


def test_only_a_mark_that_comes_with_the_weights_counts():
    model = nn.Sequential(backbone := nn.Conv2d(1, 8, 3), nn.Linear(8, 2))
    backbone.pretrained_cfg, backbone.name_or_path = {"hf_hub_id": "timm/net"}, "some/net"
    assert sign_of_training(model) is None
    backbone.weight._is_hf_initialized = True
    assert sign_of_training(model) == "0 was loaded from some/net"


def test_a_trained_backbone_without_norms_shows_among_many_new_layers():
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))
    assert sign_of_training(layers) is None
    for layer in layers[:3]:
        layer.weight.data += 0.03 * torch.randn(64, 1) * torch.randn(64)
    assert "3 of 12" in sign_of_training(layers)


def start_of(model, out, **options):
    fit(model, bright_or_dark(8, (16, 16)), steps=4, evaluations=1, out=out, **options)
    [start] = events(out, "start")
    return " ".join(start["reasons"]), any(stage["trained"] for stage in start["plan"])


def test_the_weights_of_an_earlier_run_are_pretrained(tmp_path):
    assert "learns from scratch" in start_of(pooled(), tmp_path / "a")[0]
    reasons, _ = start_of(pooled(), tmp_path / "b", init_from=tmp_path / "a")
    assert "is pretrained: it starts from the run" in reasons


@pytest.mark.parametrize(("option", "pretrained"), [(None, True), (True, True), (False, False)])
def test_the_option_decides_the_optimizer_and_the_freezing(tmp_path, option, pretrained):
    body = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU()
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))
    model[1].running_var.fill_(2)
    model[0].weight.data += torch.linspace(-1, 1, 8).view(8, 1, 1, 1)
    reasons, freezes = start_of(model, tmp_path, pretrained=option)
    assert ("AdamW: the model is pretrained" in reasons) == freezes == pretrained


@pytest.mark.parametrize(("pretrained", "coarsest"), [(None, 8), (True, 32)])
def test_the_option_decides_the_levels_of_an_own_loop(monkeypatch, pretrained, coarsest):
    monkeypatch.setattr("coarsefine.planning.traits.Traits.agreement", lambda *_: 0.0)
    loader, model = DataLoader(TensorDataset(*stripes(16, 0)), 8), pooled()
    optimizer = torch.optim.SGD(model.parameters())
    ours = cf.CoarseLoader(loader, model, optimizer, steps=50, method="auto", pretrained=pretrained)
    assert min(x.shape[-1] for x, _ in ours) == coarsest


@pytest.mark.parametrize("name", RESTORERS)
def test_a_new_restorer_shows_no_sign_of_training(name):
    scale = (2, 2) if name == "espcn" else (1, 1)
    assert sign_of_training(RESTORERS[name](dims=2, in_channels=3, outputs=3, scale=scale)) is None
