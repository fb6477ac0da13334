import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import device_ranks
import pytest
import torch
from launching import torchrun


def test_on_the_stand_in_accelerator():
    cases = Path(__file__).parents[1] / "support" / "device_cases.py"
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback")
@pytest.mark.filterwarnings("ignore::coarsefine.CoarsefineWarning")
def test_a_pipeline_between_two_devices_never_waits(tmp_path):
    torchrun(2, Path(device_ranks.__file__), tmp_path)
    for rank in range(2):
        results, waits = torch.load(tmp_path / f"{rank}.pt")
        # Between runs there are waits, and when the loss is logged.
        assert len([a for a, b in pairwise(waits) if a != b]) < len(waits) / 2
        for name, found in results.items():
            torch.testing.assert_close(found, device_ranks.trained(name, "cpu"))
