import pytest
import torch
import torch.nn.functional as F
from helpers import bright_or_dark, dense, fit, small, weights
from torch import nn

import coarsefine as cf
from coarsefine.data.batch import Batch
from coarsefine.surgery.head import Head

X, Y = DATA = bright_or_dark(8, (16, 16))


class Odd(nn.Module):
    """Declared out of order, with a squeeze-and-excite gate and a norm on flattened features."""

    def __init__(self, pool):
        super().__init__()
        self.out, self.gate = nn.Linear(4, 2), nn.Linear(3, 3)
        self.first, self.second = nn.Conv2d(1, 3, 1), nn.Conv2d(3, 3, 1)
        self.pool, self.flatten = pool, nn.Flatten()
        width = pool(torch.zeros(1, 3, 16, 16)).numel()
        self.fc, self.norm = nn.Linear(width, 4), nn.BatchNorm1d(width)

    def forward(self, x):
        x = self.first(x)
        x = x * self.gate(F.adaptive_avg_pool2d(x, 1).flatten(1))[..., None, None]
        return self.out(self.fc(self.norm(self.flatten(self.pool(self.second(x))))))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm, self.out = nn.Conv2d(1, 3, 1), nn.LSTM(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.out(self.lstm(self.first(x).flatten(2).permute(2, 0, 1))[0][-1])


@pytest.mark.parametrize(
    ("model", "split", "top"),
    [
        (Odd(nn.AvgPool2d(4)), None, {"norm", "fc", "out"}),
        (Odd(nn.AdaptiveAvgPool2d(1)), None, {"norm", "fc", "out"}),
        (Odd(nn.AvgPool2d(4)), "second", {"second", "norm", "fc", "out"}),
        (Odd(nn.AvgPool2d(4)), "out", {"out"}),
        (small(), "3", {"4", "6"}),
        (dense(), None, {"2"}),
        (Recurrent(), "lstm", {"lstm", "out"}),
    ],
)
def test_the_split(model, split, top):
    head = Head(model, Batch.of_inputs(X))
    head.survey(Batch.of_inputs(X[..., :8, :8]))
    assert set(head.top(split)) == {n for n in model.state_dict() if n.split(".")[0] in top}


@pytest.mark.parametrize("split", ["second", "out"])
@pytest.mark.parametrize("fusion", ["aligned", "published"])
def test_a_moved_split_gives_the_model_back_in_shape(split, fusion):
    model = Odd(nn.AvgPool2d(4))
    before = weights(model)
    fit(model, DATA, method=cf.MRMF(1, split=split, fusion=fusion, dense_share=0.2), steps=20)
    assert all(x.shape == before[name].shape for name, x in weights(model).items())
    assert all(not torch.equal(x, before[name]) for name, x in model.named_parameters())
