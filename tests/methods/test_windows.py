import pytest
from helpers import assert_same, dense, fit, waves, weights
from torch import nn

import coarsefine as cf


def shown(model):
    seen = []
    model.register_forward_hook(lambda _, x, y: seen.append(x[0]) if y.requires_grad else None)
    return seen


def test_windows_combine_with_coarser_grids_and_whole_samples():
    model, x = dense(outputs=1), waves(4, (32, 40))
    seen = shown(model)
    method = cf.Windows([8, (8, 12), None], factors=[2, 1, 1], shares=[2, 1, 1])
    run = fit(model, (x, x), method=method, steps=4, batch_size=6)
    assert [tuple(x.shape) for x in seen[-4:]] == [(6, 1, 8, 8)] * 2 + [
        (6, 1, 8, 12),
        (6, 1, 32, 40),
    ]
    places = [(tuple(stage["grid"]), stage["window"]) for stage in run.summary["stages"]]
    assert places == [((16, 20), (8, 8)), ((32, 40), (8, 12)), ((32, 40), None)]
    assert run.summary["work_units"] == pytest.approx(6 * (2 * 64 + 96 + 1280) / 1280)


def test_a_window_as_large_as_the_sample_is_plain_training():
    data, models = (waves(8),) * 2, [dense(outputs=1) for _ in range(2)]
    for model, method in zip(models, ["plain", cf.Windows(32)], strict=True):
        fit(model, data, method=method, steps=5, batch_size=4)
    assert_same(*map(weights, models))


def test_a_batch_of_windows_is_never_tried_on_whole_samples():
    model, sizes = dense(outputs=1), []
    model.register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
    fit(model, waves(32, (256, 256)), task="denoise", steps=3, batch_size=32)
    assert max(sizes) == 2 * 256**2


class Sized(nn.Conv2d):
    def __init__(self, multiple):
        super().__init__(1, 1, 1)
        self.multiple = multiple

    def forward(self, x):
        if x.shape[-1] % self.multiple:
            raise ValueError("wrong size")
        return super().forward(x)


def test_default_windows_suit_the_model():
    x = waves(4, (128, 128))
    run = fit(Sized(16), x, task="denoise", steps=10)
    assert all(stage["window"][1] % 16 == 0 for stage in run.summary["stages"])
    with pytest.warns(cf.CoarsefineWarning, match="full size only.*wrong size"):
        run = fit(Sized(128), x, task="denoise", steps=10)
    assert [stage["window"] for stage in run.summary["stages"]] == [None]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cf.Windows(48), "window of 48×48 does not fit in samples of 32×32"),
        (lambda: cf.Windows([24], factors=[2]), "samples of 16×16, 2.0 times coarser"),
        (lambda: cf.Windows([(8, 8, 8)]), "does not fit"),
        (lambda: cf.Windows(12), "another window: a step at 12×12 fails with .*wrong size"),
        (lambda: cf.Windows([8, 16], shares=[1]), "shares has 1 entries and sizes 2"),
        (lambda: cf.Windows(0), "edge must be a whole number"),
        (lambda: cf.Windows(factors=[2]), "need sizes"),
    ],
)
def test_bad_windows_are_refused(make, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(Sized(8), (waves(4),) * 2, method=make(), steps=1)
