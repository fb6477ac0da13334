import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from coarsefine.data.arrays import ArraySamples
from coarsefine.data.cases import open_cases
from coarsefine.data.opening import open_samples
from coarsefine.data.patches import PatchSamples
from coarsefine.planning import layout


def layout_agreement(samples):
    return layout.layout_agreement(samples, ignore_index=255)


def whole(labels):
    return ArraySamples((labels[:, None].astype(np.float32), labels))


@pytest.mark.parametrize("grid", [(5000,), (64, 96), (20, 16, 24)])
def test_maps_agree_as_far_as_they_follow_one_pattern(grid):
    rng = np.random.default_rng(0)
    pattern, noise = rng.integers(3, size=grid), rng.integers(3, size=(16, *grid))
    for share in 0, 0.5, 1:
        labels = np.where(rng.random(noise.shape) < share, pattern, noise)
        assert layout_agreement(whole(labels)) == pytest.approx(share**2, abs=0.02)


def test_maps_of_differing_sizes_are_compared_whole():
    maps = [np.indices((64 * n, 40 + n))[0] // (32 * n) for n in range(1, 6)]
    cases = open_cases(([one[None].astype(np.float32) for one in maps], maps), "train", None)
    assert layout_agreement(PatchSamples(cases, (8, 8))) == 1


def test_maps_of_one_class_and_too_few_maps_have_no_layout():
    assert layout_agreement(whole(np.zeros((8, 9, 9), np.uint8))) == 0
    assert layout_agreement(whole(np.eye(9, dtype=np.uint8)[None].repeat(3, 0))) == 0


def test_an_unlabelled_border_is_no_layout():
    labels = np.random.default_rng(0).integers(2, size=(16, 64, 64)).astype(np.uint8)
    labels[:, :20] = 255
    assert layout_agreement(whole(labels)) == pytest.approx(0, abs=0.02)


def test_a_loader_of_small_batches_gives_different_maps_to_compare():
    labels = torch.randint(2, (16, 64, 64), generator=torch.Generator().manual_seed(0))
    batches = [(y[:, None].float(), y) for y in labels.split(2)]
    samples = open_samples(DataLoader(batches, batch_size=None), "train", None)
    assert samples.makes_own_batches
    assert layout_agreement(samples) == pytest.approx(0, abs=0.02)
