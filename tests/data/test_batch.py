"""A batch moves each entry to a level by its kind, however many entries it has."""

import pytest
import torch
import torch.nn.functional as F
from helpers import waves
from torch import nn

from coarsefine.config.training import Recipe
from coarsefine.data.arrays import ArraySamples
from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.data.store import Store
from coarsefine.executors.replica import Replica, Term
from coarsefine.grids.level import Level
from coarsefine.tasks.base import TORCH_IGNORE
from coarsefine.tasks.objective import Objective, TaskSpec
from coarsefine.tasks.values import Regression

FIELD, VECTOR = waves(6, (8, 8)), torch.arange(12.0).view(6, 2)
MASK = (FIELD[:, 0] > 0).long() * 5
ENTRIES = (
    Entry("input", "field"),
    Entry("input", "other"),
    Entry("target", "label map"),
    Entry("target", "field"),
)
BATCH = Batch((FIELD, VECTOR, MASK, -FIELD), ENTRIES)


def test_each_entry_follows_a_level_by_its_kind():
    field, vector, mask, target = BATCH.at(Level((4, 4), (2, 2), "mean")).tensors
    torch.testing.assert_close(field, F.avg_pool2d(FIELD, 2))
    assert vector is VECTOR
    assert torch.equal(mask, MASK[:, [[2, 1], [6, 5]], [[2, 6], [1, 5]]])
    torch.testing.assert_close(target, -F.avg_pool2d(FIELD, 4))


@pytest.mark.parametrize("factor", [2, 4])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_coarse_label_maps_lie_where_their_inputs_do(axes, factor):
    """Picking the same cell of each block would move the balls by half a cell on every axis."""
    seeded = torch.Generator().manual_seed(0)
    places = torch.stack(torch.meshgrid([torch.arange(24.0)] * axes, indexing="ij"))
    centres = 8 + 8 * torch.rand(200, axes, *[1] * axes, generator=seeded)
    balls = (places - centres).square().sum(1) < 7.3**2
    entries = Entry("input", "field"), Entry("target", "label map")
    grid = (24 // factor,) * axes
    batch = Batch((places.expand(200, *places.shape), balls), entries).at(Level(grid, grid, "mean"))
    middle = batch.inputs.movedim(1, -1)[batch.targets].mean(0)
    torch.testing.assert_close(middle, centres.mean(0).flatten(), atol=0.15, rtol=0)


@pytest.mark.parametrize(
    ("rule", "other"),
    [
        ("decimate", Entry("input", "field")),
        ("mean", Entry("input", "label map")),
        ("mean", Entry("input", "noise")),
    ],
)
def test_a_label_map_stays_aligned_with_an_input_that_is_decimated(rule, other):
    cells = torch.arange(64).view(1, 1, 8, 8)
    entries = Entry("input", "field"), other, Entry("target", "label map")
    batch = Batch((cells.float(), cells, cells), entries).at(Level((4, 4), (4, 4), rule))
    assert batch.tensors[1].tolist() == batch.targets.tolist()


def test_the_cache_gives_what_a_batch_does_to_itself():
    samples = ArraySamples([tensor.numpy() for tensor in BATCH.tensors], Store())
    samples.entries = ENTRIES
    level, rows = Level((4, 4), (4, 4), "mean", (2, 2)), [4, 1]
    samples.cache_levels([level])
    positions = torch.tensor([[0.0, 0.9], [0.5, 0.0]]).numpy()
    fetched = samples.fetch(torch.tensor(rows).numpy(), level, positions)
    torch.testing.assert_close(fetched.tensors, BATCH[rows].at(level, positions).tensors)
    torch.testing.assert_close(fetched.inputs[0], F.avg_pool2d(FIELD, 2)[4, :, :2, 2:])


def test_splitting_and_joining_keep_the_rows_together():
    parts = BATCH.split(4)
    assert [len(part) for part in parts] == [2, 2, 1, 1]
    torch.testing.assert_close(Batch.concatenate(parts).tensors, BATCH.tensors)
    assert BATCH.targets is MASK
    assert BATCH.with_targets(VECTOR).tensors[2] is VECTOR


def test_it_cannot_be_mistaken_for_a_pair():
    with pytest.raises(TypeError):
        _, _ = BATCH[:2]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.field, self.vector = nn.Linear(64, 1), nn.Linear(2, 1)

    def forward(self, field, vector):
        return self.field(field.flatten(1)) + self.vector(vector)


def test_a_second_input_reaches_the_model_through_accumulation_and_a_resized_head():
    """For a linear head, the loss on block means is that on their prolongation."""
    model, targets, level = TwoInputs(), torch.randn(6, 1), Level((4, 4), rule="mean")
    batch = Batch((FIELD, VECTOR, targets), (*ENTRIES[:2], Entry("target", "other")))
    means = F.interpolate(F.avg_pool2d(FIELD, 2), scale_factor=2)
    expected = torch.autograd.grad(F.mse_loss(model(means, VECTOR), targets), model.parameters())

    recipe = Recipe(accumulate=3)
    spec = TaskSpec(Regression(), TORCH_IGNORE, 2, True, "mse")
    replica = Replica(model, recipe, Objective(recipe, spec, torch.device("cpu")), batch)
    replica.set_step(6)
    replica.head.survey(batch.at(level))
    replica.gradient([Term(batch.at(level), level)])
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
