import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, bright_or_dark, dense, fit, flat, pooled, waves, weights

import coarsefine as cf

X, Y = bright_or_dark()
WITH_NAN = X.clone().index_fill(0, torch.tensor([17]), torch.nan)
CASES = {
    "exactly one budget.*none": {"steps": None},
    "exactly one budget.*epochs and steps": {"epochs": 1},
    "steps must be a whole number": {"steps": 2.5},
    "seconds must be a number above zero": {"steps": None, "seconds": float("nan")},
    "batch_size must be": {"batch_size": 0},
    "lr must be": {"lr": -1},
    "Did you mean 'progressive'": {"method": "progresive"},
    "48 inputs but 47 targets": {"train": (X, Y[:-1])},
    "train is empty": {"train": (X[:0], Y[:0])},
    "must be a pair": {"train": X},
    "channel axis": {"train": (X.flatten(1), Y)},
    "differ in shape": {"train": ([np.zeros((1, 8, 8)), np.zeros((1, 9, 9))], [0, 1])},
    "array of numbers": {"train": (X, np.array(["a", "b"] * 24))},
    "Sample 17 of the train inputs": {"train": (WITH_NAN, Y)},
    "Sample 17 of the train targets": {"train": (X, WITH_NAN[:, 0, 0, :2])},
    "train has the label 2, but.*2 classes": {"train": (X, Y + 1)},
    "train has the label -1": {"train": (X, Y - 1), "loss": F.cross_entropy},
    "val has the label 5": {"val": (X, Y * 5)},
    "in train but 3×32×32 in val": {"val": (X.repeat(1, 3, 1, 1), Y)},
    "Evaluation fails": {"val": (X[..., :16], Y)},
    "Evaluation fails: ZeroDiv": {"metrics": [lambda out, y: 1 / 0]},
    r"rejects a batch of shape \(2, 3, 32, 32\)": {"train": (X.repeat(1, 3, 1, 1), Y)},
    "does not match a target of 5": {"train": (X, torch.zeros(48, 5))},
    "does not suit the task": {"task": "segment"},
    "training step fails.*ZeroDiv": {"loss": lambda out, y: 1 / 0},
    "one number": {"loss": torch.nn.CrossEntropyLoss(reduction="none")},
    "augment must return a pair": {"augment": lambda x, y: x},
    "fails.*TypeError.*augment takes": {"augment": lambda x: x},
    "optimizer must be a callable": {"optimizer": 3},
    "Did you mean .adamw.": {"optimizer": "adam"},
    "scheduler factory failed": {"scheduler": lambda optimizer: None},
    "device 'gpu' cannot be used": {"device": "gpu"},
    "has 3 entries": {"method": cf.Progressive(factors=[(2, 2, 2)])},
    "is a class": {"loss": torch.nn.CrossEntropyLoss},
    "scheduler needs gamma": {"scheduler": torch.optim.lr_scheduler.ExponentialLR},
    "ignore_index is for labels": {"train": (X, torch.zeros(48, 2)), "ignore_index": -1},
    "does not leave it out": {"ignore_index": 0, "loss": lambda out, y: (out[:, 0] - y).sum()},
    "resume needs out": {"resume": True, "out": None},
}


@pytest.mark.parametrize("message", CASES)
def test_a_mistake_is_named_before_anything_changes(message, tmp_path):
    model = flat()
    before = weights(model)
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(model, **{"train": (X, Y), "steps": 5, "out": tmp_path / "run", **CASES[message]})
    assert_same(model.state_dict(), before)
    assert not (tmp_path / "run").exists()


def test_a_field_on_the_wrong_grid():
    with pytest.raises(cf.CoarsefineError, match=r"1×32×32, which does not match.*1×16×16"):
        fit(dense(outputs=1), (waves(), waves(grid=(16, 16))), steps=1)


def test_a_mask_of_0_and_255_is_not_silently_half_ignored():
    x = waves()
    with pytest.raises(cf.CoarsefineError, match="label 255"):
        fit(dense(outputs=2), (x, torch.where(x[:, 0] > 0, 255, 0)), steps=1)


def test_a_model_with_nothing_to_train():
    with pytest.raises(cf.CoarsefineError, match="nothing to train"):
        fit(pooled().requires_grad_(False), (X, Y), steps=1)
