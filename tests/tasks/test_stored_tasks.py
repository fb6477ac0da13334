"""A task that is read back from a run's folder decodes outputs as it was trained to."""

import pytest
import torch
import torch.nn.functional as F
from helpers import dense, fit, pooled, waves

import coarsefine as cf

X = waves(12, (8, 8))
CLASSES, MAPS = torch.arange(12) % 3, torch.bucketize(X[:, 0], torch.tensor([-0.3, 0.3]))


@pytest.mark.parametrize(
    ("task", "network", "targets", "decode"),
    [
        ("classify", pooled, CLASSES, lambda x: x.argmax(1)),
        ("segment", dense, MAPS, lambda x: x.argmax(1)),
        ("regress", pooled, X[:, 0, 0, :3], lambda x: x),
        ("field", dense, X.repeat(1, 3, 1, 1), lambda x: x),
        ("multi-label", pooled, F.one_hot(CLASSES), lambda x: x > 0),
        ("multi-label", dense, F.one_hot(MAPS).movedim(-1, 1), lambda x: x > 0),
    ],
)
def test_each_task_predicts_in_the_form_of_its_targets(task, network, targets, decode, tmp_path):
    model = network(outputs=3)
    fit(model, (X, targets), task=task, steps=2, method="plain", evaluations=1, out=tmp_path)
    predicted = cf.load(tmp_path, network(outputs=3), device="cpu")(X)
    assert predicted.shape == targets.shape
    torch.testing.assert_close(predicted, decode(model.eval()(X).detach()))
