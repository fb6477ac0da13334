"""Several real ranks over loopback, against one process."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import scenarios
import torch
from helpers import assert_same, events
from launching import torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback and /proc")


@pytest.fixture(scope="module", params=[pytest.param(2, marks=pytest.mark.slow), 3])
def job(request, tmp_path_factory):
    """The folder of a job that ran every scenario, and each rank's results."""
    folder = tmp_path_factory.mktemp("job")
    for name, method in scenarios.FUSING.items():
        scenarios.interrupted(folder / f"begun {name}", method)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COARSEFINE_CACHE", str(folder / "cache"))
        torchrun(request.param, Path(scenarios.__file__), folder)
    return folder, [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


def assert_alike(ours, theirs):
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=1e-9, atol=1e-11)
    assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-5)


@pytest.mark.parametrize("name", scenarios.ALIKE)
def test_several_ranks_give_the_weights_and_metrics_of_one(job, name):
    first, *others = (results[name] for results in job[1])
    assert_alike(first, scenarios.ALIKE[name]())
    for other in others:
        assert_same(other["weights"], first["weights"])
        assert other["metrics"] == first["metrics"]


def test_gradients_leave_during_the_backward_pass_from_the_second_step_on(job):
    for results in job[1]:
        first, *later = results["overlap"]
        assert first == 0 and min(later) >= 2


def test_the_two_models_train_on_separate_groups(job):
    count, results = len(job[1]), job[1][0]
    coarse, dense, *_, last = results["published"]["summary"]["stages"]
    assert (coarse["model"], dense["model"]) == ("coarse", "dense")
    assert coarse["ranks"] + dense["ranks"] == last["ranks"] == count
    assert {stage["ranks"] for stage in results["in turn"]["summary"]["stages"]} == {count}


def test_a_machine_decodes_and_restricts_each_sample_once(job):
    for ranks in zip(*(results["caching"] for results in job[1]), strict=True):
        reads, restricted = zip(*ranks, strict=True)
        assert reads[0] >= 600 and not any(reads[1:])
        assert sum(restricted) == 600 and min(restricted) >= 600 // len(ranks) - 6
    assert list((job[0] / "cache").iterdir()) == []


def test_a_timed_run_with_batch_norm_ends_alike_on_all_ranks_and_has_one_record(job):
    folder, everyone = job[0] / "timed", job[1]
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    for results in everyone:
        assert_same(results["timed"]["weights"], saved)
        assert_same(results["finished"]["weights"], saved)
    stages = json.loads((folder / "summary.json").read_text())["stages"]
    assert [event["stage"] for event in events(folder, "stage")] == [s["stage"] for s in stages]
    assert len(events(folder, "start")) == len(events(folder, "end")) == 1


def test_ranks_agree_on_an_adaptive_allocation(job):
    first, *others = (results["adaptive"] for results in job[1])
    [measured] = events(job[0] / "adaptive", "allocation")
    assert len(measured["batches"]) > 1
    for other in others:
        assert_same(other["weights"], first["weights"])


@pytest.mark.parametrize("name", scenarios.FUSING)
def test_a_pair_resumes_on_another_number_of_ranks(job, name):
    folder, results = job[0] / f"stopped {name}", job[1][0]
    unbroken = scenarios.ALIKE[name]()
    assert_alike(results[f"resumed {name}"], unbroken)
    options = {"method": scenarios.FUSING[name], "out": folder, "resume": True}
    assert_alike(scenarios.result(scenarios.net(1), **options), unbroken)
    for start in ("begun", "stopped"):
        [resumed] = events(job[0] / f"{start} {name}", "resume")
        assert 0 < resumed["step"] < unbroken["summary"]["steps"]


def test_every_rank_is_told_of_a_refusal(job):
    causes = (
        "Rank 1 has the training data",
        "Rank 1 has the metrics",
        "cannot be divided",
        "already holds",
        "Too many",
        "NaN",
    )
    for results in job[1]:
        for cause, message in zip(causes, results["refusals"], strict=True):
            assert cause in message


def test_all_ranks_raise_if_one_does_and_carries_on(job):
    for results in job[1]:
        assert "its disk" in results["one fails"][0]
        assert "lr must be" in results["one fails"][1]


def test_ranks_can_train_apart(job):
    for rank, results in enumerate(job[1]):
        assert_alike(results["apart"], scenarios.result(scenarios.net(), seed=rank))


def test_a_comparison_runs_on_all_ranks(job):
    stored = json.loads((job[0] / "comparison" / "compare.json").read_text())
    assert stored["complete"] and stored["setup"]["ranks"] == len(job[1])
    assert all(
        results["comparison"]["speedups"] == job[1][0]["comparison"]["speedups"]
        for results in job[1]
    )
