import pytest
import torch
from helpers import bright_or_dark, dense, events, fit, flat, grids, waves, weights

import coarsefine as cf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="make gpu runs it on CUDA")


@pytest.mark.parametrize("resident", [True, False])
def test_cuda_agrees_with_the_cpu(resident):
    x, results = waves(), []
    for device in ("cpu", "cuda"):
        model, tuning = dense(outputs=1), cf.Tuning(mixed_precision=False, resident=resident)
        fit(model, (x, -x), steps=20, device=device, tuning=tuning, optimizer=torch.optim.SGD)
        results.append(weights(model))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)


def test_mixed_precision_trains_and_returns_the_model(tmp_path):
    model = flat()
    options = {"steps": 40, "lr": 0.01, "device": "cuda", "augment": cf.Augment(), "out": tmp_path}
    run = fit(model, bright_or_dark(), **options)
    assert (run.metrics["accuracy"], len(grids(run))) == (1, 5)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("cpu", torch.float32)}


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_both_graphs_are_recorded_and_train_as_eager_steps(tmp_path, optimizer):
    x, results = waves(), []
    for graphs in (False, True):
        model, tuning = dense(outputs=1), cf.Tuning(mixed_precision=False, graphs=graphs)
        options = {"method": "plain", "optimizer": optimizer, "out": tmp_path / str(graphs)}
        fit(model, (x, -x), steps=12, device="cuda", tuning=tuning, clip=1, **options)
        results.append(weights(model))
    of_pass, of_update = (event["text"] for event in events(tmp_path / "True", "decision"))
    assert "takes a step from" in of_pass and "is used" in of_update
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)
