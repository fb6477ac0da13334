"""Whatever a run writes of a model, it reads: with any wrappers, and any entries in its state."""

import enum
from collections import deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_same, bright_or_dark, events, fit, flat
from torch import nn

import coarsefine as cf
from coarsefine.runtime.serialization import filled, round_trip

DATA = bright_or_dark(16)


def interrupt(make, out, **options):
    def stop(event):
        if event["event"] == "loss" and event["step"] > 4:
            raise KeyError

    with pytest.raises(KeyError):
        fit(make(), DATA, DATA, out=out, checkpoint_seconds=0, callbacks=[stop], **options)


def wrapped(model):
    model[0] = torch.compile(model[0], backend="eager")
    model[6] = nn.DataParallel(model[6])
    return nn.DataParallel(torch.compile(model, backend="eager"))


@pytest.mark.parametrize("method", ["mrt", "mrmf"])
@pytest.mark.parametrize(("first", "second"), [(wrapped, lambda m: m), (lambda m: m, wrapped)])
def test_a_run_goes_on_and_opens_with_other_wrappers(tmp_path, method, first, second):
    options = {"steps": 16, "method": method, "keep": "best", "evaluations": 4}
    fit(whole := flat(), DATA, DATA, **options)
    interrupt(lambda: first(flat()), tmp_path / "a", **options)
    stored = torch.load(tmp_path / "a/checkpoint.pt")["executor"]["model"]
    assert stored.keys() == whole.state_dict().keys()
    fit(second(flat()), DATA, DATA, out=tmp_path / "a", resume=True)
    assert_same(safetensors.torch.load_file(tmp_path / "a/model.safetensors"), whole.state_dict())
    opened = cf.load(tmp_path / "a", wrapped(flat(seed=1)), "cpu").model
    assert torch.equal(opened(DATA[0]), whole.eval()(DATA[0]))
    later = wrapped(flat(seed=1))
    fit(later, DATA, steps=1, lr=1e-9, method="plain", init_from=tmp_path / "a")
    torch.testing.assert_close(list(later.parameters()), list(whole.parameters()))


class Kind(enum.Enum):
    DENSE = 1


@dataclass
class Tally:
    passes: int
    activation: object = torch.tanh


class Operator(nn.Module):
    """It has tied, complex and sparse tensors, and adds to its `state_dict`."""

    def __init__(self):
        super().__init__()
        self.body, self.tally = flat(), Tally(0)
        self.tied = self.body[0]
        self.gain = nn.Parameter(torch.ones(2, dtype=torch.cfloat))
        self.register_buffer("wide", torch.randn(3, dtype=torch.cdouble).conj())
        self.register_buffer("narrow", torch.randn(3, dtype=torch.cfloat).conj())
        self.register_buffer("sparse", torch.eye(3).to_sparse())

    def forward(self, x):
        return self.body(x) * self.gain.abs()

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        state["_metadata"] = {"act": nn.functional.gelu, "layer": nn.Conv2d, "kind": Kind.DENSE}
        state["tally"] = self.tally
        return state

    def load_state_dict(self, state):
        assert state.pop("_metadata")["act"] is nn.functional.gelu
        self.tally = state.pop("tally")
        return super().load_state_dict(state)


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, nn.Sequential])
def test_unusual_entries_resume_and_load(tmp_path, wrap, monkeypatch):
    if wrap is nn.DataParallel:
        monkeypatch.setattr("coarsefine.runs.folder.METADATA_BYTES", 0)
    options = {"steps": 8, "method": "progressive"}
    whole, resumed, fresh = Operator(), Operator(), Operator()
    fit(wrap(whole), DATA, DATA, **options)
    interrupt(lambda: wrap(Operator()), tmp_path, **options)
    fit(wrap(resumed), DATA, DATA, out=tmp_path, resume=True)
    fresh.wide, fresh.narrow, fresh.tally.passes = (
        torch.zeros(3).cdouble(),
        fresh.gain[[0] * 3].detach(),
        7,
    )
    cf.load(tmp_path, wrap(fresh), "cpu")
    for model in resumed, fresh:
        assert_same(model.named_parameters(), whole.named_parameters())
        assert_same(model.named_buffers(), whole.named_buffers())
    assert wrap is nn.Sequential or fresh.tally == Tally(0)


def test_lazy_layers_are_given_their_weights(tmp_path):
    def lazy():
        return nn.Sequential(nn.LazyConv2d(2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    fit(model := lazy(), DATA, steps=2, method="plain", out=tmp_path)
    assert_same(cf.load(tmp_path, lazy(), "cpu").model.state_dict(), model.state_dict())


def test_values_come_back_with_their_types():
    point = namedtuple("Point", "x y")
    plain = [b"", bytearray(b"a"), {1, (2, 3)}, frozenset([1]), deque([1], 2), {(1, 2): np.int8(3)}]
    stored = round_trip([plain, np.zeros((0, 2), ">i2"), np.array(["ab"]), point(1, Tally(4))])
    found = filled(stored, [None, None, None, point(0, Tally(0))])
    assert found[0] == plain and list(map(type, found[0])) == list(map(type, plain))
    assert (found[1].shape, found[1].dtype.str, found[2].tolist()) == ((0, 2), ">i2", ["ab"])
    assert found[3] == point(1, Tally(4)) and type(found[3]) is point


def test_an_optimizer_whose_steps_make_objects_is_refused_before_training(tmp_path):
    class Tallying(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["tally"] = Tally(1)

    with pytest.raises(cf.CoarsefineError, match=r"optimizer cannot go .* Tally"):
        fit(flat(), DATA, steps=2, optimizer=lambda p: Tallying(p, 0.1), out=tmp_path / "r")
    assert not (tmp_path / "r").exists()


class Viewing(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).view(len(x), -1))


def test_a_run_goes_on_if_its_model_fails_in_the_stored_memory_format(tmp_path):
    def make():
        return Viewing(nn.Conv2d(1, 4, 3, padding=1), nn.Linear(4 * 32**2, 2))

    interrupt(make, tmp_path, steps=16, method="plain")
    stored = torch.load(tmp_path / "checkpoint.pt")
    stored["executor"]["channels_last"] = True
    torch.save(stored, tmp_path / "checkpoint.pt")
    assert fit(make(), DATA, DATA, out=tmp_path, resume=True).steps == 16
    assert events(tmp_path, "resume")[0]["step"] > 0
