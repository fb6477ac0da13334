"""torch keeps its settings for TF32 even without a GPU."""

import pytest
import torch
from torch import backends

from coarsefine.executors.precision import Precision
from coarsefine.runtime.devices import using_tf32

CUDA = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
CHOICES = {
    "none": lambda: None,
    "all in TF32": lambda: setattr(backends, "fp32_precision", "tf32"),
    "exact convolutions": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "products in TF32": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "the old flag of cuDNN": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "the old flag of products": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
}


@pytest.fixture(autouse=True)
def restored():
    yield
    backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("highest")
    for owner in backends, backends.cuda.matmul, backends.mkldnn.matmul:
        owner.fp32_precision = "none"


def settings():
    def read(flag):
        try:
            return flag()
        except RuntimeError:
            return "mixed"

    old = lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision
    return [one.fp32_precision for one in (*CUDA, backends.mkldnn.matmul)], list(map(read, old))


@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.parametrize("choice", CHOICES)
def test_it_is_set_whatever_the_user_chose_and_then_restored(choice, wanted):
    CHOICES[choice]()
    before = settings()
    with using_tf32(wanted):
        assert {one.fp32_precision for one in CUDA} == {"tf32" if wanted else "ieee"}
        assert backends.cudnn.allow_tf32 == backends.cuda.matmul.allow_tf32 == wanted
    assert settings() == before


@pytest.mark.parametrize("choice", ["exact convolutions", "the old flag of cuDNN"])
def test_a_user_who_asks_for_exact_convolutions_gets_them(monkeypatch, choice):
    monkeypatch.setattr("coarsefine.executors.precision.has_tf32", lambda _: True)
    assert Precision(torch.device("cpu"), True, False).tf32
    CHOICES[choice]()
    assert not Precision(torch.device("cpu"), True, False).tf32
