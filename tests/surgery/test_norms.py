from types import SimpleNamespace

import pytest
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


@pytest.mark.parametrize("theirs", [2, 4])
def test_shared_norms_are_calibrated_only_while_every_rank_has_a_batch(theirs):
    """Each pass exchanges statistics, so a further one would wait for the other rank for ever."""
    has_batch = iter([True] * theirs + [False])

    def all_reduce(values):  # The other rank has the same samples.
        return values.copy_(values + values.flip(0)) if values.ndim > 1 else values.mul_(2)

    group = SimpleNamespace(size=2, rank=0, meet=lambda: None, all_reduce=all_reduce)
    group.all_gather = lambda ours: [ours, next(has_batch)]
    norm, inputs = nn.SyncBatchNorm(2), [mean + torch.randn(4, 2, 5) for mean in (1, 2, 7)]
    recalibrate(norm, lambda batch: batch.call(norm), map(Batch.of_inputs, inputs), group)
    torch.testing.assert_close(norm.running_mean, torch.cat(inputs[:theirs]).mean((0, 2)))
    assert len(list(has_batch)) == max(0, theirs - 3)  # It has told the other that it is done.
