import os
import subprocess
import sys
from pathlib import Path


def test_on_the_stand_in_accelerator():
    cases = Path(__file__).parents[1] / "support" / "device_cases.py"
    command = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400)
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-3000:]
