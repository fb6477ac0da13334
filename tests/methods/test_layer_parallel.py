import json

import numpy as np
import pytest
import torch
from helpers import bright_or_dark, events, waves
from torch import nn

import coarsefine as cf

X, Y = bright_or_dark(24, (16, 16))
X = (X + 3 * waves(24, (16, 16))).double()


@pytest.mark.parametrize(
    "options",
    [
        {"coupling": "lagrangian"},
        {"stages": 1},
        {"cuts": []},
        {"cuts": ["a"], "stages": 3},
        {"serial": 1.5},
        {"serial": -0.1},
        {"downsample": 0.5},
        {"beta": 0},
        {"eta": 2},
        {"beta": 3},
        {"alternations": 2},
        {"delay": 1, "coupling": "penalty"},
        {"delay": 0},
        {"alternations": 0},
        {"progressive": "yes"},
        {"progressive": {"factor": [2]}},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(cf.CoarsefineError, match=next(iter(options))):
        cf.LayerParallel(**options)


@pytest.mark.filterwarnings("ignore:One process", "ignore:The . stages")
def test_the_command_trains_resumes_and_evaluates(run, tmp_path):
    np.savez(tmp_path / "data.npz", x=X.float().numpy(), y=Y.numpy())
    method = {"name": "layer-parallel", "cuts": ["groups.0"], "progressive": {"factors": [2]}}
    config = {"method": method, "model": "wide-resnet", "model_options": {"depth": 10, "widen": 1}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    run("train data.npz --config config.yaml --steps 4 --out run")
    assert "already finished" in run("train data.npz --out run --resume")
    assert "accuracy" in run("evaluate run data.npz")
    assert [e["coupling"] for e in events(tmp_path / "run", "stage")] == ["streaming"] * 2


class PositionEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = nn.Parameter(torch.zeros(1, 1, 16, 16))

    def forward(self, x):
        return x + self.places


class OwnConv(nn.Conv2d):
    """Tracing looks into it, and finds a function in place of a layer."""


@pytest.mark.filterwarnings("ignore:One process")
@pytest.mark.parametrize("conv", [nn.Conv2d, OwnConv])
def test_a_short_run_is_balanced_by_multiplications_too(conv, tmp_path):
    """All 3×3 convolutions multiply equally often, though the last two give fewer values."""
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 16, 1), PositionEmbedding(), nn.LayerNorm([16, 16, 16])),
        *(conv(16, 16, 3, padding=1), conv(16, 16, 3, padding=1)),
        *(nn.Conv2d(16, 64, 1, stride=4), nn.Conv2d(64, 64, 3, padding=1)),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)),
    )
    cf.fit(model, (X.float(), Y), method="layer-parallel", steps=2, out=tmp_path, progress=False)
    assert events(tmp_path, "start")[0]["plan"][0]["split"]["cuts"] == ["2"]
