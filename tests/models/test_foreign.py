"""Networks that others wrote."""

import warnings

import pytest
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, fit, grids, waves, weights

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from monai import losses
    from monai.networks import nets
    from transformers import ResNetConfig, ResNetForImageClassification

SEGMENTERS = {
    "UNet": lambda dims: nets.UNet(dims, 1, 2, (4, 8, 8), (2, 2), num_res_units=1),
    "SegResNet": lambda dims: nets.SegResNet(dims, 8, 1, 2, blocks_down=(1, 1), blocks_up=(1,)),
    "SegResNetDS": lambda dims: nets.SegResNetDS(dims, 4, 1, 2, blocks_down=(1, 1, 1), dsdepth=2),
    "DynUNet": lambda dims: nets.DynUNet(
        dims, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 4, 8], deep_supervision=True
    ),
}


def masks(dims, seed=0):
    x = waves(8, (32, 32) if dims == 2 else (16, 16, 16), seed)
    return x, (x > 0).long()


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("name", SEGMENTERS)
def test_monai_segmenters_train_every_weight_coarse_to_fine(name, dims):
    before = weights(model := SEGMENTERS[name](dims))
    run = fit(
        model,
        masks(dims),
        masks(dims, 1),
        method="progressive",
        steps=40,
        batch_size=2,
        lr=1e-2,
        evaluations=1,
    )
    assert len(grids(run)) > 2
    assert run.metrics["accuracy"] > 0.8
    assert not [n for n, p in model.named_parameters() if p.ndim > 1 and p.equal(before[n])]


def test_monai_deep_supervision_loss():
    loss = losses.DeepSupervisionLoss(losses.DiceCELoss(to_onehot_y=True, softmax=True))
    data = [(x, y.float()) for x, y in (masks(2), masks(2, 1))]
    run = fit(
        SEGMENTERS["SegResNetDS"](2),
        *data,
        method="progressive",
        task="segment",
        loss=loss,
        steps=40,
        lr=1e-2,
    )
    assert len(grids(run)) > 2
    assert run.metrics["mean_iou"] > 0.8


@pytest.mark.parametrize("dims", [2, 3])
def test_monai_densenet(dims):
    model = nets.DenseNet(dims, 1, 2, init_features=4, growth_rate=4, block_config=(1, 1))
    data = bright_or_dark(16, (32,) * dims)
    run = fit(model, data, data, steps=30, batch_size=4, lr=1e-2, evaluations=1)
    assert len(grids(run)) > 2
    assert run.metrics["accuracy"] == 1


@pytest.mark.parametrize("loss", [None, lambda output, y: F.cross_entropy(output.logits, y)])
def test_a_transformers_resnet_keeps_its_frozen_layers(loss):
    config = ResNetConfig(
        num_channels=1, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=2
    )
    model = ResNetForImageClassification(config).train()
    frozen = model.resnet.embedder.requires_grad_(False).eval()
    before, data = weights(frozen), bright_or_dark(32, (64, 64))
    run = fit(model, data, data, loss=loss, steps=40, batch_size=8, lr=1e-2, evaluations=2)
    assert len(grids(run)) > 2
    assert run.metrics["accuracy"] == 1
    assert_same(before, weights(frozen))
    assert not frozen.training
