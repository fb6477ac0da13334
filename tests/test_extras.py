"""stop_at, accumulated gradients, callbacks, TensorBoard, notebooks and compiling."""

import sys

import numpy as np
import pytest
import torch
from helpers import (
    assert_same,
    bright_or_dark,
    dense,
    events,
    fit,
    flat,
    pooled,
    waves,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf

TRAIN, VAL = bright_or_dark(), bright_or_dark(seed=1)


@pytest.mark.parametrize("stop_at", [1.0, {"loss": 0.2}, {"accuracy": 1, "loss": 0.3}])
def test_a_run_ends_at_its_goal_with_the_model_that_reached_it(tmp_path, stop_at):
    run = fit(model := flat(), TRAIN, VAL, steps=400, stop_at=stop_at, out=tmp_path)
    *earlier, reaching, last = events(tmp_path, "evaluation")
    assert run.summary["reached"] is True
    assert run.steps == reaching["step"] == 20 * (len(earlier) + 1) < 200
    assert run.metrics == reaching["metrics"] == last["metrics"]
    assert (model.eval()(VAL[0]).argmax(1) == VAL[1]).float().mean() == run.metrics["accuracy"]


@pytest.mark.parametrize("flag", ["2", '{"loss":-1}'])
def test_a_goal_that_is_missed_costs_the_whole_budget(run, tmp_path, flag):
    np.savez("d.npz", x=TRAIN[0], y=TRAIN[1])
    run(f"train d.npz --steps 6 --stop-at {flag} --out r")
    [end] = events(tmp_path / "r", "end")
    assert (end["reached"], end["steps"]) == (False, 6)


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


@pytest.mark.parametrize("method", ["plain", "progressive", cf.MGE(2, allocation="published")])
def test_accumulated_batches_equal_one_large_batch_also_with_ignored_cells(method):
    x = waves(24).double()
    y = (x[:, 0] > 0).long().masked_fill(x[:, 0] > 0.7, 255)
    sizes, small, large = [], dense().double(), dense().double()
    small.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    how = {"method": method, "epochs": 4, "ignore_index": 255}
    run = fit(small, (x, y), batch_size=4, accumulate=3, **how)
    fit(large, (x, y), batch_size=12, **how)
    assert (run.steps, max(sizes)) == (8, 4)
    torch.testing.assert_close(weights(small), weights(large))


def test_a_loader_gives_several_of_its_own_batches_to_a_step():
    def loader(size):
        return DataLoader(TensorDataset(x, x.square()), size, sampler=list(range(len(x))))

    x, small, large = waves(24).double(), dense(outputs=1).double(), dense(outputs=1).double()
    fit(small, loader(4), accumulate=2, epochs=2, method="plain")
    fit(large, loader(8), epochs=2, method="plain")
    torch.testing.assert_close(weights(small), weights(large))


def test_callbacks_get_every_event_and_cannot_spoil_the_record(tmp_path):
    kinds = []
    callbacks = [lambda event: event.clear(), lambda event: kinds.append(event["event"])]
    fit(pooled(), TRAIN, VAL, steps=20, out=tmp_path, callbacks=callbacks)
    assert len(kinds) == len((tmp_path / "events.jsonl").read_text().splitlines())
    assert (kinds[0], kinds[-1]) == ("start", "end")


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


@pytest.mark.filterwarnings("ignore")
def test_a_notebook_gets_one_bar_that_is_updated_in_place(tmp_path, monkeypatch):
    from jupyter_client.manager import run_kernel

    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cell = (
        "import torch, coarsefine as cf; x = torch.randn(8, 1, 32, 32);"
        "cf.fit(torch.nn.Conv2d(1, 1, 1), (x, x), steps=20, device='cpu');"
    )
    messages = []
    with run_kernel(kernel_name="python3") as kernel:
        reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok"
    kinds = [message["msg_type"] for message in messages]
    assert kinds.count("display_data") == 1 < kinds.count("update_display_data")
    streams = [message["content"] for message in messages if message["msg_type"] == "stream"]
    assert "Trained for" in "".join(one["text"] for one in streams if one["name"] == "stdout")


class Counting:
    """A compiler's backend that changes nothing, and notes the grids that it is given."""

    def __init__(self):
        torch.compiler.reset()
        self.edges = []

    def __call__(self, graph, examples):
        self.edges += [x.shape[-1] for x in examples if x.ndim == 4 and x.shape[-1] > 3]
        return graph


def test_a_compiled_model_is_not_compiled_for_probes_and_short_stages():
    backend, eager = Counting(), flat()
    fit(eager, TRAIN, VAL, steps=20)
    fit(torch.compile(model := flat(), backend=backend), TRAIN, VAL, steps=20)
    assert backend.edges == []
    assert_same(weights(eager), weights(model))


def test_each_stage_is_compiled_once_if_asked_and_trains_alike():
    backend, how = Counting(), {"steps": 20, "method": cf.Progressive([2]), "evaluations": 4}
    fit(eager := flat(), TRAIN, VAL, **how)
    fast = torch.compile(model := flat(), backend=backend, dynamic=False)
    run = fit(fast, TRAIN, VAL, tuning=cf.Tuning(compile=True), **how)
    assert backend.edges == [16, 32]
    assert [stage["compiled"] for stage in run.summary["stages"]] == [True, True]
    torch.testing.assert_close(weights(eager), weights(model))


def test_a_compiler_that_fails_does_not_end_the_run(tmp_path):
    def broken(graph, examples):
        raise OSError("no C++ compiler")

    torch.compiler.reset()
    model = torch.compile(nn.Sequential(*pooled()), backend=broken)
    run = fit(model, TRAIN, steps=5, method="plain", tuning=cf.Tuning(compile=True), out=tmp_path)
    assert run.summary["stages"][0]["compiled"] is False
    assert "Going on without" in events(tmp_path, "decision")[0]["text"]
