import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import events

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("fixture", sorted(path.name for path in FIXTURES.glob("run-*")))
def test_a_stored_run_of_every_format_resumes_and_opens(run, tmp_path, fixture):
    """Never regenerate these folders. Add one for each new format: CONTRIBUTING.md says how."""
    shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    run("train data.npz --out unfinished --resume")
    assert events(tmp_path / "unfinished", "resume")[0]["step"] > 0
    for folder in ("finished", "unfinished"):
        run(f"predict {folder} data.npz --out {folder}.npy")
    np.testing.assert_allclose(np.load("finished.npy"), np.load("predicted.npy"), atol=1e-4)
    np.testing.assert_allclose(np.load("unfinished.npy"), np.load("predicted.npy"), atol=1e-2)
    assert "already finished" in run("train data.npz --out finished --resume")
