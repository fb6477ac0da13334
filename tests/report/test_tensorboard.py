import sys

import pytest
from helpers import bright_or_dark, events, fit, pooled

import coarsefine as cf

TRAIN, VAL = bright_or_dark(), bright_or_dark(seed=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboard_reads_what_the_latest_run_logged(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit(pooled(), TRAIN, VAL, steps=30, evaluations=3, out=tmp_path, tensorboard=True)
    fit(
        pooled(),
        TRAIN,
        VAL,
        steps=20,
        evaluations=2,
        out=tmp_path,
        tensorboard=True,
        overwrite=True,
    )
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val/loss")
    due = [(e["step"], pytest.approx(e["metrics"]["loss"])) for e in events(tmp_path, "evaluation")]
    assert [(point.step, point.value) for point in logged] == due


def test_a_missing_tensorboard_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(cf.CoarsefineError, match="pip install tensorboard"):
        fit(pooled(), TRAIN, steps=1, tensorboard=tmp_path)
