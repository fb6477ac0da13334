"""One real rank for each layer stage, over loopback, against one process that runs them in turn."""

import sys
from pathlib import Path

import layer_scenarios as scenarios
import pytest
import torch
from helpers import assert_same, events
from launching import torchrun
from scenarios import deep

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback and /proc"),
    pytest.mark.filterwarnings("ignore:One process", "ignore:The . stages", "ignore:A parallel"),
]


@pytest.fixture(
    scope="module", params=[3, *(pytest.param(ranks, marks=pytest.mark.slow) for ranks in (2, 4))]
)
def job(request, tmp_path_factory):
    """The folder of a job that ran every scenario, and each rank's results."""
    folder, stages = tmp_path_factory.mktemp("job"), request.param
    for name in scenarios.COUPLINGS[::2]:
        scenarios.stopped(stages, name, folder / f"begun {name}")
    torchrun(stages, Path(scenarios.__file__), folder)
    return folder, [torch.load(folder / f"{rank}.pt") for rank in range(stages)]


@pytest.mark.parametrize("name", scenarios.ALIKE)
def test_every_rank_ends_with_the_weights_of_one_process(job, name):
    alone = scenarios.result(len(job[1]), **scenarios.ALIKE[name])
    for results in job[1]:
        assert_same(results[name]["weights"], alone["weights"])
        assert results[name]["metrics"] == alone["metrics"]


@pytest.mark.parametrize("name", scenarios.COUPLINGS[::2])
def test_a_checkpoint_passes_between_the_ranks_and_one_process(job, name):
    folder, [first, *_] = job
    assert_same(first[f"resumed {name}"]["weights"], first[name]["weights"])
    options = {"out": folder / f"stopped {name}", "resume": True, "seed": 5}
    assert_same(scenarios.result(len(job[1]), name, **options)["weights"], first[name]["weights"])
    for start in ("begun", "stopped"):
        assert [event["step"] for event in events(folder / f"{start} {name}", "resume")] == [11]


def test_a_rank_without_bfloat16_works_beside_one_with_it(job):
    unlike, alike = (job[1][0][name]["metrics"]["loss"] for name in ("unlike", "bfloat16"))
    assert unlike == pytest.approx(alike, rel=0.05)


def test_a_rank_holds_only_its_own_optimizer_state(job):
    assert sum(results["moments"] for results in job[1]) == len(list(deep().parameters()))


def test_a_timed_run_reports_each_stage(job):
    [layers] = events(job[0] / "timed", "layers")
    assert len(layers["parts"]) == job[1][0]["timed"]["summary"]["ranks"] == len(job[1])
    assert all(part["busy_seconds"] > 0 < part["sent_bytes"] for part in layers["parts"])
    assert "The projection for these cuts" in (job[0] / "timed" / "report.html").read_text()


def test_every_rank_is_told_of_a_refusal(job):
    for results in job[1]:
        causes = "needs one rank", "already holds", "Cannot write the cache", "NaN"
        assert all(cause in said for cause, said in zip(causes, results["refusals"], strict=True))
