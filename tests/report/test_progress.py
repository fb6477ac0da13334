import re

import pytest
from helpers import bright_or_dark, fit, flat

DATA = bright_or_dark()


@pytest.mark.filterwarnings("ignore")
def test_a_notebook_gets_one_bar_that_is_updated_in_place(tmp_path, monkeypatch):
    from jupyter_client.manager import run_kernel

    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cell = (
        "import torch, coarsefine as cf; x = torch.randn(8, 1, 32, 32);"
        "cf.fit(torch.nn.Conv2d(1, 1, 1), (x, x), steps=20, method='progressive', device='cpu');"
    )
    messages = []
    with run_kernel(kernel_name="python3") as kernel:
        reply = kernel.execute_interactive(cell, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok"
    kinds = [message["msg_type"] for message in messages]
    assert kinds.count("display_data") == 1 < kinds.count("update_display_data")
    streams = [message["content"] for message in messages if message["msg_type"] == "stream"]
    assert "Trained for" in "".join(one["text"] for one in streams if one["name"] == "stdout")


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_level_loss_and_time_left(terminal, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1" if terminal else "0")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("coarsefine.report.progress.LINE_SECONDS", 0)
    fit(flat(), DATA, steps=20, progress=True)
    printed = capsys.readouterr()
    assert re.search(r"stage 1/5 8×8 .*loss [\d.]+, .* left", printed.err)
    assert ("\x1b[" in printed.err, printed.out) == (terminal, "")
