"""The published networks have their published layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import coarsefine as cf
from coarsefine import models
from coarsefine.io.description import Description
from coarsefine.models.restorers import pixel_shuffle
from coarsefine.tasks.labels import Classification, Segmentation
from coarsefine.tasks.values import Regression


def built(name, shape, outputs, **options):
    design = models.design(name, Description(Regression(), shape, [outputs]), options)
    with torch.device("meta"):
        model = models.build(**design)
        assert model(torch.empty(2, *shape)).shape == (2, outputs)
    convolutions = [m.out_channels for m in model.modules() if hasattr(m, "out_channels")]
    linears = [m.in_features for m in model.modules() if isinstance(m, nn.Linear)]
    return convolutions, linears


def test_cosmoflow():
    widths = [16, 32, 64, 128, 256, 256, 256]
    assert built("cosmoflow", [4, 128, 128, 128], 4) == (widths, [256 * 2**3, 2048, 256])
    assert built("cosmoflow", [4, 32, 32, 32], 4) == (widths[:3], [64 * 4**3, 256, 64])
    assert built("cosmoflow", [1, 75, 90], 2, depth=4)[1][0] == 128 * 2 * 3


@pytest.mark.parametrize(
    ("name", "options", "millions"),
    [
        ("cifar-resnet", {}, 0.27),
        ("cifar-resnet", {"depth": 110}, 1.73),
        ("wide-resnet", {"depth": 28, "widen": 10}, 36.5),
    ],
)
def test_the_cifar_networks_have_their_published_sizes(name, options, millions):
    data = Description(Classification(classes=10), [3, 32, 32], [])
    with torch.device("meta"):
        model = models.build(**models.design(name, data, options))
        assert model(torch.empty(2, 3, 32, 32)).shape == (2, 10)
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(millions * 1e6, rel=0.01)
    with pytest.raises(cf.CoarsefineError, match="6n"):
        models.design(name, data, {"depth": 21})


@pytest.mark.parametrize("length", [1024, 8192, 65536])
def test_the_resnet_strides_early_on_a_long_signal_and_sees_a_third_of_it(length):
    design = models.design(None, Description(Classification(classes=3), [1, length], []), {})
    model, signal = models.build(**design).eval(), torch.zeros(1, 1, length)
    signal[..., length // 2] = torch.nan
    assert model.stem(signal).shape[-1] <= length / 4
    reached = model.stages(model.stem(signal)).isnan()[0, 0]
    assert reached.sum() >= 10 and len(reached) == 32


@pytest.mark.parametrize(
    ("grid", "spacing", "may_stay_coarse", "widths"),
    [
        ([256, 256], None, True, [16, 32, 64, 128]),
        ([256, 256], None, False, [8, 16, 32, 64, 128, 128]),
        ([128, 128, 96], None, True, [8, 16, 32, 64]),
        ([128, 128, 96], None, False, [8, 16, 32, 64, 128]),
        ([128, 128, 8], [1, 1, 6], True, [16, 32, 64, 128]),
        ([64, 64, 64], None, True, [8, 16, 32, 64]),
        ([32, 32, 32], None, True, [16, 32, 64]),
    ],
)
def test_the_widths_of_the_unet(grid, spacing, may_stay_coarse, widths):
    data = Description(Segmentation(classes=2), [1, *grid], grid, spacing=spacing)
    assert models.design(None, data, {}, may_stay_coarse)["options"]["widths"] == widths


def test_a_large_image_gets_a_longer_first_stride():
    strides = [
        models.design(None, Description(Classification(classes=2), [1, edge, edge], []), {})[
            "options"
        ]
        for edge in (32, 128, 300)
    ]
    assert [options["stem_stride"] for options in strides] == [1, 2, 4]


def test_mlperf_cosmoflow():
    widths = [32, 64, 128, 256, 512]
    assert built("cosmoflow-mlperf", [4, 128, 128, 128], 4) == (widths, [512 * 4**3, 128, 64])


def test_neuron_inverter():
    linears = [180 * 24, 512, 512, 512, 256, 128]
    assert built("neuron-inverter", [4, 1600], 15) == ([30, 90, 180], linears)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 7}, "too small"),
        ({"depth": 9}, "from 1 to 7"),
        ({"dept": 3}, "Did you mean 'depth'"),
        ({"hidden": 8}, "--model-options"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cf.CoarsefineError, match=message):
        built("cosmoflow", [4, 32, 32, 32], 4, **options)


def test_the_shuffle_is_torchs():
    x = torch.randn(2, 18, 4, 5)
    assert torch.equal(pixel_shuffle(x, (3, 3)), F.pixel_shuffle(x, 3))


@pytest.mark.parametrize(("name", "depth"), [("cifar-resnet", 14), ("wide-resnet", 16)])
def test_a_residual_block_with_no_weights_passes_its_input_on(name, depth):
    data = Description(Classification(classes=10), [3, 32, 32], [])
    block = models.build(**models.design(name, data, {"depth": depth})).groups[0][1]
    x = torch.rand(2, block.first[0].in_channels, 4, 4)
    assert not torch.equal(block(x), x)
    for weight in block.parameters():
        nn.init.zeros_(weight)
    assert torch.equal(block(x), x)
