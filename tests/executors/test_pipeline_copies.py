"""Two copies of a two-stage pipeline, on four real ranks, against one pipeline."""

import sys
from pathlib import Path

import copies_scenarios
import pytest
import torch
from copies_scenarios import result
from helpers import assert_same
from launching import torchrun
from layer_scenarios import stopped

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback"),
    pytest.mark.filterwarnings("ignore:One process", "ignore:The . stages", "ignore:A parallel"),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    stopped(2, "streaming", folder / "begun", is_divisible=True, steps=14)
    torchrun(4, Path(copies_scenarios.__file__), folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


@pytest.mark.parametrize("name", [*copies_scenarios.ALIKE, "resumed"])
def test_the_copies_give_the_weights_of_one_pipeline(ranks, name):
    alone, first = result(2, **copies_scenarios.ALIKE.get(name, {})), ranks[0][name]
    torch.testing.assert_close(first["weights"], alone["weights"], rtol=1e-9, atol=1e-11)
    assert first["summary"]["ranks"] == 4
    for other in ranks[1:]:
        assert_same(other[name]["weights"], first["weights"])


def test_every_rank_hears_of_a_failure(ranks):
    assert all("its disk" in own["failed"] and "NaN" in own["diverged"] for own in ranks)
