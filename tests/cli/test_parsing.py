import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from helpers import class_folders

import coarsefine as cf
from coarsefine import CoarsefineError, methods, models
from coarsefine.cli.options import COMMANDS
from coarsefine.cli.parsing import parse
from coarsefine.config.options import flags_of


def test_flags_win_over_a_config_and_a_runs_config_repeats_it(run, tmp_path):
    class_folders(tmp_path / "data")
    text = (
        "epochs: 9\nlr: 1e-3\nbatch-size: 4\nflip: false\nmethod: {name: progressive, factors: [2]}"
    )
    (tmp_path / "c.yaml").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    run("train data --steps 4 --batch-size 6 --config c.yaml --out a")
    config = yaml.safe_load((tmp_path / "a/config.yaml").read_text())
    assert [config[key] for key in ("steps", "lr", "batch_size", "flip")] == [4, 1e-3, 6, False]
    run("train data --config a/config.yaml --out b")
    run("train data --out a --resume")
    assert len({(tmp_path / f / "model.safetensors").read_bytes() for f in "ab"}) == 1
    (tmp_path / "config.yaml").write_text("flip: 0")
    assert "flip cannot be 0" in run("train data --config config.yaml --out c", 2)
    assert "not written by a run" in run("train data --steps 1 --out . --overwrite", 2)
    (tmp_path / "c.yaml").write_text("epoch: 3")
    assert "Did you mean 'epochs'" in run("train data --config c.yaml --out c", 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train absent --out run --steps 1", "absent does not exist"),
        ("train data --out run", "exactly one budget"),
        ("train data --out run --steps 1 --seconds 1", "exactly one budget"),
        ("train data --steps 1", "needs --out"),
        ("train data --out run --steps many", "steps"),
        ("train data --out run --steps 1 --method mystery", "plain, progressive"),
        ("train data --out run --steps 1 --model unet", "Use resnet"),
        ("train data --out run --steps 1 --colour", "--colour"),
        ("evaluate data data", "holds no run"),
        ("compare data --out run", "needs seconds"),
    ],
)
def test_mistakes_exit_with_status_2(run, tmp_path, line, message):
    class_folders(tmp_path / "data", count=3)
    assert message in run(line, 2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_help_needs_no_torch(command):
    line = [sys.executable, "-X", "importtime", "-m", "coarsefine", command, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert f"usage: coarsefine {command}" in done.stdout
    assert "| torch\n" not in done.stderr.replace("  ", "")


def test_a_runs_config_imports_no_code_and_flags_are_whole_words(tmp_path):
    (config := tmp_path / "config.yaml").write_text("format_version: 1\nmodel: net.py:make\nout: r")
    with pytest.raises(CoarsefineError, match="never imports"):
        parse("train", ["d", "--config", str(config)])
    with pytest.raises(CoarsefineError, match="--seed"):
        parse("compare", ["d", "--out", "r", "--seed", "7"])


@pytest.mark.parametrize("quoted", [False, True])
@pytest.mark.parametrize("command", ["train", "compare"])
def test_no_value_of_a_config_imports_anything(tmp_path, monkeypatch, command, quoted):
    (tmp_path / "planted.py").write_text("class A: pass")
    monkeypatch.syspath_prepend(tmp_path)
    spec = {"class_path": "planted.A"}
    spec = json.dumps(spec) if quoted else spec
    keys = {key for group in COMMANDS[command].groups for key in flags_of(group)}
    for key in keys & {"model_options", "method", "define", "tries", "ladder", "stop_at", "size"}:
        for value in spec, [{"x": spec}], {"x": spec}, {"x": {"y": [spec]}}, {"x": [{"y": spec}]}:
            for written in value, json.dumps(value):
                (config := tmp_path / "c.yaml").write_text(json.dumps({key: written}))
                with suppress(CoarsefineError):
                    parse(command, ["d", "--out", "r", "--config", str(config)])
                assert "planted" not in sys.modules, (key, written)


def test_mappings_keep_their_values():
    flags = "--model-options={x: {class_path: a.B}, rate: 1e-3}", "--model-options.depth=3"
    _, given = parse(
        "train", ["d", "--out=r", *flags, "--stop-at={dice: 1}", "--method={name: mrt}"]
    )
    assert given["model_options"] == {"x": {"class_path": "a.B"}, "rate": 1e-3, "depth": 3}
    assert (given["stop_at"], given["method"]) == ({"dice": 1.0}, {"name": "mrt"})


def test_a_runs_config_is_known_by_its_folder_too(tmp_path):
    for name in "events.jsonl", "checkpoint.pt":
        (tmp_path / name).touch()
    (config := tmp_path / "config.yaml").write_text("model: net.py:make")
    with pytest.raises(CoarsefineError, match="never imports"):
        parse("train", ["d", "--out", "r", "--config", str(config)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**21, "the limit is 1,048,576"),
        ("a: &a [*a]", "the limit is 100,000"),
        ("lr: 1e-3\nlr: 1e-4", "lr twice"),
    ],
    ids=["long", "endless", "twice"],
)
def test_configs_past_the_limits(run, tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert message in run("train d.npz --config c.yaml --out r", status=2)


@pytest.mark.parametrize("config", sorted(Path(__file__).parents[2].glob("recipes/*.yaml")))
def test_a_recipe_is_a_valid_config(config):
    _, given = parse("train", ["data", "--out", "run", "--config", str(config)])
    assert isinstance(methods.resolve(given["method"]), cf.MRMF)
    assert given["model"] in models.MODELS
