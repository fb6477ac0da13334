import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from coarsefine.cli.main import main

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")
torch.set_num_threads(1)
if not os.environ.get("COARSEFINE_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # So the tests and their subprocesses use the CPU.
ORDINARY_CPU = {**torch.cpu.get_capabilities(), "avx512_bf16": False}


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that the imports made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("COARSEFINE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    # Otherwise a test's precision would depend on the machine and on its timings.
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: ORDINARY_CPU)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def plot_only_where_it_is_tested(request, monkeypatch):
    """Drawing the report's plot takes longer than most tests' training."""
    if request.path.parent.name != "report" and request.path.stem != "test_stored_runs":
        monkeypatch.setattr("coarsefine.report.page.quality_plot", lambda events: b"")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a scratch folder, and returns its output or its error message."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line, status=0):
        capsys.readouterr()
        found = main(line.split())
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return call
