"""Boxes and points follow levels, windows, flips and a model that stays coarse."""

import pytest
import torch
import torch.nn.functional as F
from helpers import fit, pooled
from torch import nn
from torch.utils.data import DataLoader

import coarsefine as cf
from coarsefine.data.batch import Batch
from coarsefine.data.entry import Entry
from coarsefine.runtime.distributed import SINGLE_PROCESS
from coarsefine.tasks.detection import MeanAveragePrecision

QUICK = {"steps": 8, "batch_size": 4, "evaluations": 1}


def picture(number, grid=(32, 48)):
    """Channel k is one inside box k. Some pictures have no box."""
    generator = torch.Generator().manual_seed(number)
    image, labels = torch.zeros(3, *grid), torch.randperm(3, generator=generator)[: number % 4]
    low = 4 * torch.randint(4, (len(labels), 2), generator=generator)
    boxes = torch.cat([low, low + 4 * torch.randint(2, 5, low.shape, generator=generator)], 1)
    for label, (left, top, right, bottom) in zip(labels, boxes, strict=True):
        image[label, top:bottom, left:right] = 1
    masks = image[labels].to(torch.uint8)
    return image, {"boxes": boxes.float(), "labels": labels, "id": number, "masks": masks}


def extent(cells):
    rows, columns = (cells > 0.5).nonzero().T
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()


class Finder(nn.Module):
    """Has torchvision's conventions, and finds the boxes of `picture` exactly."""

    def __init__(self):
        super().__init__()
        self.body, self.shapes = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2)), set()

    def forward(self, images, targets=None):
        features = sum(self.body(image[None]).square().mean() for image in images)
        if not self.training:
            return [self.found(image) for image in images]
        assert targets is not None, "targets should not be none when in training mode"
        for image, target in zip(images, targets, strict=True):
            self.shapes.add(tuple(image.shape[1:]))
            found, order = self.found(image), target["labels"].argsort()
            assert found["labels"].equal(target["labels"][order])
            torch.testing.assert_close(found["boxes"], target["boxes"][order])
            if "masks" in target:
                assert target["masks"].equal(image[target["labels"]] > 0.5)
        return {"first": features, "second": 2 * features}

    @staticmethod
    def found(image):
        labels = (image > 0.5).flatten(1).any(1).nonzero()[:, 0]
        boxes = torch.stack([extent(image[label]) for label in labels] or [torch.ones(4)])
        return {"boxes": boxes[: len(labels)], "labels": labels, "scores": torch.ones(len(labels))}


def step(model, batch):
    return sum(model(*batch).values())


def as_lists(samples):
    return tuple(zip(*samples, strict=True))


SAME = [picture(number) for number in range(12)]
UNMASKED = [(image, {"boxes": t["boxes"], "labels": t["labels"]}) for image, t in SAME]
DIFFERING = [picture(number, (32 + 8 * (number % 3), 48)) for number in range(12)]
FORMS = {
    "cached": UNMASKED,
    "with masks": SAME,
    "two lists": tuple(map(list, as_lists(UNMASKED))),
    "differing": DIFFERING,
    "loader": DataLoader(SAME, 4, collate_fn=as_lists),
    "loader of differing": DataLoader(DIFFERING, 4, shuffle=True, collate_fn=as_lists),
}
METHODS = {
    "levels": cf.Progressive([4, 2], restriction="mean"),
    "windows": cf.Windows([8, 16], factors=[2, 1], restriction="mean"),
    "mge": cf.MGE(2, allocation="published"),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("form", FORMS)
def test_boxes_stay_on_their_objects(form, method):
    options = QUICK | {"method": METHODS[method], "augment": cf.Augment((0, 1))}
    run = fit(model := Finder(), FORMS[form], FORMS[form], step=step, **options)
    assert len(model.shapes) > 1 and run.metrics["map"] == 1


@pytest.mark.parametrize("form", ["cached", "loader of differing"])
def test_a_detector_that_stays_coarse_gives_boxes_in_the_full_grids_cells(form, tmp_path):
    options = QUICK | {"resolution": 2, "method": "plain", "out": tmp_path}
    run = fit(Finder(), FORMS[form], FORMS[form], step=step, kinds={"boxes": "boxes"}, **options)
    images, targets = as_lists(DIFFERING[1:4])
    for found, target in zip(cf.load(tmp_path, Finder(), "cpu")(images), targets, strict=True):
        torch.testing.assert_close(found["boxes"], target["boxes"][target["labels"].argsort()])
    assert run.metrics["map"] == 1 and run.summary["resolution"]["factors"] == [2, 2]


def test_an_own_loop_gets_its_lists():
    optimizer = torch.optim.SGD((model := Finder()).parameters(), 0.1)
    loader = FORMS["loader of differing"]
    for images, targets in cf.CoarseLoader(
        loader, model, optimizer, epochs=1, method=METHODS["levels"]
    ):
        assert type(images) is type(targets) is tuple and type(targets[0]["id"]) is int
        step(model, (images, targets)).backward()
    assert {width for _, width in model.shapes} == {12, 24, 48}


def test_a_loss_gets_lists_of_targets():
    def loss(outputs, targets):
        return F.mse_loss(outputs[:, 0], torch.tensor([float(len(t["boxes"])) for t in targets]))

    run = fit(pooled(channels=3), UNMASKED, loss=loss, kinds={"boxes": "boxes"}, **QUICK)
    assert run.steps == 8
    with pytest.raises(cf.CoarsefineError, match="Give step"):
        fit(Finder(), FORMS["loader"], **QUICK)


class Resize(nn.Module):
    def __init__(self):
        super().__init__()
        self.min_size, self.max_size = (128,), 300

    def forward(self, images):
        return F.interpolate(images, scale_factor=self.min_size[0] / min(images.shape[2:]))


def test_a_model_that_resizes_its_inputs_gets_cheaper_or_is_told_how():
    seen, data = set(), (torch.rand(8, 3, 32, 48), torch.arange(8) % 2)
    model = nn.Sequential(Resize(), pooled(channels=3))
    model[1].register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].shape[2]))
    fit(model, data, method=cf.Progressive([2]), **QUICK)
    assert seen == {64, 128} and model[0].min_size == (128,)
    with pytest.warns(cf.CoarsefineWarning, match="seems to resize its inputs"):
        fit(nn.Sequential(nn.Upsample(128), model[1]), data, method=cf.Progressive([2]), **QUICK)


class Centroid(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        shares = x / x.flatten(2).sum(2)[(...,) + (None,) * (x.ndim - 2)]
        cells = torch.meshgrid([torch.arange(n) + 0.5 for n in x.shape[2:]], indexing="ij")
        return (
            torch.stack([(shares * c).flatten(2).sum(2) for c in cells[::-1]], -1)
            + 0 * self.offset.sum()
        )


@pytest.mark.parametrize("grid", [(32,), (16, 32), (16, 16, 32)])
@pytest.mark.parametrize("options", [{"method": METHODS["levels"]}, {"resolution": 2}])
def test_points_follow_the_grid_under_an_ordinary_loss(grid, options):
    def loss(outputs, points):
        torch.testing.assert_close(outputs, points, atol=0.05, rtol=0)
        return F.mse_loss(outputs, points)

    images = torch.zeros(8, 5, *grid)
    for image, starts in zip(
        images.flatten(0, 1), 4 * torch.randint(1, 3, (40, len(grid))), strict=True
    ):
        image[tuple(slice(start, start + 4) for start in starts)] = 1
    data, kinds = (images, Centroid()(images).detach()), {"targets[0]": "points"}
    run = fit(
        Centroid(), data, data, loss=loss, kinds=kinds, augment=cf.Augment(), **options, **QUICK
    )
    torch.testing.assert_close(run.model(images), data[1], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("message", "boxes"),
    [
        ("never exceeds 1", [[0.1, 0.1, 0.5, 0.5]]),
        ("second corner", [[20, 20, 4, 4]]),
        ("4 columns", [[4, 4]]),
    ],
)
def test_boxes_in_another_convention_are_refused(message, boxes):
    data = [(image, {"boxes": torch.tensor(boxes)}) for image, _ in SAME]
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(Finder(), data, step=step, kinds={"boxes": "boxes"}, **QUICK)


def test_mean_average_precision_against_a_closed_form():
    """One box is exact. The other overlaps by 0.62, which passes three of the ten thresholds."""
    true = torch.tensor([[[0, 0, 100, 100.0]], [[0, 0, 100, 100]]])
    entries = Entry("input", "field"), Entry("target", "boxes", "boxes")
    found = [
        {
            "boxes": torch.tensor([[0, 0, 100, height]]),
            "scores": torch.tensor([score]),
            "labels": torch.ones(1),
        }
        for height, score in ((100.0, 0.9), (62.0, 0.8))
    ]
    metric = MeanAveragePrecision()
    metric.update(found, Batch((torch.zeros(2, 1, 8, 8), true), entries))
    half = 51 / 101  # The recalls 0 to 0.5, of 0 to 1 in steps of 0.01.
    expected = {"map": 0.3 + 0.7 * half, "map_50": 1, "map_75": half}
    assert metric.compute(SINGLE_PROCESS) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["labels", "category_id", "kind"])
def test_a_detector_with_the_wrong_classes_scores_nothing_and_needs_no_step(name):
    def data(shift):
        return [
            (x, {"boxes": t["boxes"], name: (t["labels"] + shift) % 3 + 3 * shift}) for x, t in SAME
        ]

    assert cf.evaluate(Finder(), data(0)) == {"map": 1, "map_50": 1, "map_75": 1}
    assert cf.evaluate(Finder(), data(1))["map"] == 0


def test_one_box_a_sample_is_scaled_and_padding_stays():
    def noting(model, batch):
        seen.add(
            (batch["image"].shape[-1], *batch["boxes"][0].tolist(), *batch["padded"][0][0].tolist())
        )
        return model(batch["image"]).mean()

    seen, box = set(), torch.tensor([8, 0, 40, 32.0])
    data = [
        {"image": x, "boxes": box, "padded": torch.stack([-torch.ones(4), box])} for x, _ in SAME
    ]
    options = QUICK | {"method": cf.Progressive([2]), "augment": cf.Augment(), "step": noting}
    fit(pooled(channels=3), data, kinds={"padded": "boxes"}, **options)
    assert seen == {(48, 8, 0, 40, 32, -1, -1, -1, -1), (24, 4, 0, 20, 16, -1, -1, -1, -1)}
    with pytest.raises(cf.CoarsefineError, match="shares of the edge"):
        fit(pooled(channels=3), [{"image": x, "boxes": box / 48} for x, _ in SAME], **options)
