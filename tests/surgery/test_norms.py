import torch
from torch import nn

from coarsefine.data.batch import Batch
from coarsefine.surgery.norms import recalibrate


def test_calibration_takes_the_mean_over_all_batches_with_dropout_off():
    model = nn.Sequential(nn.Dropout(0.5), norm := nn.BatchNorm1d(2))
    model(100 + torch.randn(4, 2, 5))
    inputs = [size + size * torch.randn(4, 2, 5) for size in (1, 2, 7)]
    recalibrate(model, lambda batch: batch.call(model), map(Batch.of_inputs, inputs))
    torch.testing.assert_close(norm.running_mean, sum(x.mean((0, 2)) for x in inputs) / 3)
    torch.testing.assert_close(norm.running_var, sum(x.var((0, 2)) for x in inputs) / 3)
    assert all(module.training for module in model.modules())
