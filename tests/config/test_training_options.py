import pytest
from helpers import assert_same, bright_or_dark, fit, pooled, weights

import coarsefine as cf

TRAIN, VAL = bright_or_dark(), bright_or_dark(seed=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_at": "high"}, "stop_at must be a number"),
        ({"stop_at": {"acuracy": 0.9}}, "Did you mean 'accuracy'"),
        ({"stop_at": 0.9, "val": None}, "stop_at needs val"),
        (
            {"stop_at": 1, "metrics": {"spread": lambda out, y: out.std()}},
            "Is more of 'spread'",
        ),
        ({"accumulate": 0}, "accumulate must be a whole number"),
        ({"accumulate": 2, "method": "layer-parallel"}, "does not accumulate"),
        ({"callbacks": ["log"]}, "callback must be a function"),
        ({"tensorboard": True}, "together with out"),
    ],
)
def test_bad_options_are_refused_before_training(options, message):
    before = weights(model := pooled())
    with pytest.raises(cf.CoarsefineError, match=message):
        fit(model, TRAIN, **{"val": VAL, "steps": 5, **options})
    assert_same(before, weights(model))
