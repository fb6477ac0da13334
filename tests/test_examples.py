import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_and_changes_few_lines(example, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(example), "--tiny"])
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(r"(Dice|error|Accuracy|precision) \d+\.\d+", capsys.readouterr().out)
    assert 0 < example.read_text().count("# coarsefine") <= 5
