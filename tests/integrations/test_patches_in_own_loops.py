"""Patches in a hand-written loop, and under Lightning."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import coarsefine as cf
from coarsefine.lightning import CoarseToFine


def numbered(number, height, width):
    """Return a sample whose channels hold its number and each cell's row and column."""
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    labels = ((rows == 3) & (columns == 5)).long()
    return torch.stack([torch.full_like(rows, number), rows, columns]).float(), labels


def check_patches(inputs, labels):
    """Check that full-size patches are unbroken regions, with the labels of their own cells."""
    assert (inputs[:, 1].diff(dim=1) == 1).all() and (inputs[:, 2].diff(dim=2) == 1).all()
    assert torch.equal(labels, ((inputs[:, 1] == 3) & (inputs[:, 2] == 5)).long())


def coarse_loader(pairs, **options):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return cf.CoarseLoader(DataLoader(pairs, 3), model, optimizer, **options)


@pytest.mark.parametrize("cache", [True, False])
def test_a_loop_gets_a_patch_of_each_sample_that_its_sampler_names(cache):
    pairs = [numbered(n, 90 + n, 120 - n) for n in range(6)]
    loader = coarse_loader(pairs, epochs=6, method=cf.Progressive([2, 1]), patch=16, cache=cache)
    edges, corners = [], set()
    for _ in range(6):
        seen = []
        for inputs, labels in loader:
            seen += inputs[:, 0, 0, 0].round().tolist()
            edges.append(inputs.shape[-1])
            if edges[-1] == 16:
                check_patches(inputs, labels)
                assert labels[0].any()  # Every third patch lies on the rare class.
                corners.add(tuple(inputs[1, 1:, 0, 0].tolist()))
            else:
                assert inputs[:, 1, 4, 0] - inputs[:, 1, 3, 0] == pytest.approx(2, abs=1e-3)
        assert seen == list(range(6))
    assert edges == sorted(edges) and set(edges) == {8, 16}
    assert len(corners) == edges.count(16)


def test_a_small_sample_is_mirrored_with_its_labels():
    pairs = [numbered(n, 4, 8) for n in range(3)]
    [(inputs, labels)] = coarse_loader(pairs, epochs=1, method="plain", patch=(8, 8))
    assert inputs[0, 1, :, 0].tolist() == [0, 1, 2, 3, 3, 2, 1, 0]
    assert labels[0].nonzero().tolist() == [[3, 5], [4, 5]] and labels.min() == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", [cf.Progressive([2, 1]), cf.Windows([8, None])])
def test_lightning_steps_on_patches(method):
    seen = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2))

        def training_step(self, batch, _):
            seen.append([tensor.clone() for tensor in batch])
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callback = CoarseToFine(method, patch=16)
    trainer = pl.Trainer(max_epochs=5, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(Module(), DataLoader([numbered(n, 60, 70) for n in range(6)], 3))
    assert [inputs.shape[-1] for inputs, _ in (seen[0], seen[-1])] == [8, 16]
    for inputs, labels in seen:
        if inputs.shape[-1] == 16 or isinstance(method, cf.Windows):
            check_patches(inputs, labels)
            assert labels[0].any()
    assert len({tuple(inputs[1, 1:, 0, 0].tolist()) for inputs, _ in seen}) == len(seen)
