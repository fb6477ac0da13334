"""Ranks that fail at different moments print one error between them."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch.distributed as dist

from coarsefine.cli import console


@pytest.fixture
def launcher(monkeypatch):
    """The key-value store that torchrun keeps for its ranks."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "3"}
    for name, value in {**settings, "TORCHELASTIC_USE_AGENT_STORE": "True"}.items():
        monkeypatch.setenv(name, value)
    return store


def test_only_the_first_rank_to_fail_prints_until_the_job_restarts(launcher, monkeypatch, capsys):
    for restart, rank in ("02", "00", "01", "10"):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restart)
        monkeypatch.setenv("RANK", rank)
        console.print_error("No data.")
    assert capsys.readouterr().err == "error on rank 2: No data.\nerror: No data.\n"


def test_no_rank_exits_before_the_error_is_printed(launcher):
    printing, order = Event(), []

    def print_once_both_have_failed():
        printing.set()
        while launcher.add("coarsefine/error/None", 0) < 2:
            pass
        order.append("printed")

    with ThreadPoolExecutor() as pool:
        first = pool.submit(console._once_for_the_job, print_once_both_have_failed)
        printing.wait()
        console._once_for_the_job(lambda: order.append("printed again"))
        order.append("exited")
        first.result()
    assert order == ["printed", "exited"]
