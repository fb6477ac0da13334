"""What a rank does with NCCL after a failure. The job and its NCCL backend are mocks."""

from datetime import timedelta
from unittest.mock import MagicMock

import pytest

from coarsefine.runtime import distributed


@pytest.fixture
def job(monkeypatch):
    """torch.distributed on the first of two ranks. `job.nccl` is its group's NCCL backend."""
    job = MagicMock()
    job.get_rank.return_value, job.get_world_size.return_value = 0, 2
    job.new_group.return_value._get_backend.return_value = job.nccl
    job.store.add.return_value, job.store.check.return_value = 2, False
    monkeypatch.setattr("torch.distributed.get_backend_config", lambda _: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.delattr("sys.last_value", raising=False)
    replaced = {"dist": job, "_groups": {}, "_failures": 0, "job_store": lambda: job.store}
    for name, value in (replaced | {"abort_process_groups": job.abort}).items():
        monkeypatch.setattr(distributed, name, value)
    return job


def test_a_gpu_waits_only_minutes(job):
    distributed.world()
    job.nccl._set_default_timeout.assert_called_once_with(timedelta(minutes=10))


def test_a_rank_that_fails_aborts_and_destroys_nothing(job):
    with pytest.raises(KeyError), distributed.failing_together(None):
        raise KeyError
    job.nccl.abort.assert_called_once()
    distributed._leave()
    assert job.abort.called and not job.destroy_process_group.called


def test_a_rank_that_loses_another_frees_its_gpu_at_once(job):
    job.broadcast.side_effect = RuntimeError("Connection closed by peer")
    with pytest.raises(distributed.LostRankError):
        distributed.world().broadcast_numbers(1)
    job.nccl.abort.assert_called_once()


@pytest.mark.parametrize("has_crashed", [False, True])
def test_a_script_ends_in_order_unless_it_has_crashed(job, monkeypatch, has_crashed):
    if has_crashed:
        monkeypatch.setattr("sys.last_value", KeyError(), raising=False)
    distributed._leave()
    assert job.abort.called == has_crashed != job.destroy_process_group.called
