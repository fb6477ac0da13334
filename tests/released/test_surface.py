"""All that release 0.1.0 offered is still there. Names, keys and optional parameters may be added.

`surface.py` made the listing from that release. Never regenerate it.
"""

import ast
import json
from pathlib import Path

import golden
import pytest
import surface
import torch
import torch.nn.functional as F
import yaml

import coarsefine as cf
from coarsefine.cli.main import main

RELEASED = json.loads((Path(__file__).parents[1] / "fixtures" / "surface-1.json").read_text())
METHODS = {
    "plain": "Plain",
    "progressive": "Progressive",
    "mrt": "MRT",
    "mrmf": "MRMF",
    "mge": "MGE",
    "full-multiscale": "FullMultiscale",
    "windows": "Windows",
    "layer-parallel": "LayerParallel",
}
ORDINARY = yaml.safe_load("""
method: progressive
steps: 10
seed: 1
out: results
stop_at: 0.9
evaluations: 2
checkpoint_seconds: 5
tensorboard: true
resume: true
json: true
model: resnet
model_options: {widths: [2, 4]}
batch_size: 8
accumulate: 2
lr: 0.01
weight_decay: 0.1
label_smoothing: 0.2
flip: true
shift: 0.1
standardise: false
device: cpu
task: classify
ignore_index: 255
size: [32, 32]
own_scale: true
channel_axis: last
input_key: x
target_key: labels
one_per_file: false
targets: targets.npy
val_fraction: 0.2
split_seed: 1
threads: 1
layout: channels-last
compile: false
keep_memory: false
mixed_precision: false
cudnn_benchmark: false
resident: false
cache: false
cache_gb: 1.5
cache_dir: cache
data_parallel: false
workers: 1
methods: [progressive, mrmf]
define: {halved: {name: progressive, factors: [2]}}
seeds: 2
tries: [{lr: 0.01, batch_size: 8}, {lr: 0.03}]
baselines: [plain]
ladder: [0.5, 2]
tune_at: 2
metric: accuracy
jobs: 2
""")
RESTORING = yaml.safe_load("""
method: {name: windows, sizes: [16, 32]}
seconds: 1.5
out: results
stop_at: {psnr: 30}
overwrite: true
task: deblur
patch: [64, 64]
noise: 0.05
blur: 1.5
missing: 0.1
hole: 2
scale: 2
value_range: [0, 4095]
tries: {plain: [{lr: 0.01}], progressive: [{lr: 0.03}]}
ladder: {plain: [2, 4]}
""")
SHORTHAND = yaml.safe_load("""
epochs: 2.5
out: results
size: 32
methods: mrmf
ladder: 2
""")
SHORT_RUN = {"steps": 1, "out": "results"}
CONFIGS = {"ordinary": ORDINARY, "restoring": RESTORING, "shorthand": SHORTHAND}
"""Valid values for every key, in as many configs as it takes to keep them compatible."""


def assert_takes_the_same_calls(now, released):
    def positional(parameters):
        return [p["name"] for p in parameters if p["kind"] != "KEYWORD_ONLY"]

    assert positional(now)[: len(positional(released))] == positional(released)
    by_name = {parameter["name"]: parameter for parameter in now}
    for parameter in released:
        # One that was required may have been given a default.
        assert by_name.pop(parameter["name"], {}).items() >= parameter.items()
    assert [name for name, added in by_name.items() if "default" not in added] == []


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_name_keeps_its_signature_members_and_bases(name):
    title, _, attribute = name.rpartition(".")
    module, released = surface.MODULES[title], RELEASED["python"][name]
    assert attribute in module.__all__
    now = surface.description(getattr(module, attribute))
    assert now.keys() == released.keys()
    for part in ("bases", "members"):
        assert set(now.get(part, ())) >= set(released.get(part, ()))
    assert_takes_the_same_calls(now.get("parameters", []), released.get("parameters", []))
    for method, parameters in released.get("calls", {}).items():
        assert_takes_the_same_calls(now["calls"][method], parameters)


def test_compare_takes_the_options_that_it_shares_with_fit():
    options = {
        "loss": F.cross_entropy,
        "metrics": {"entropy": F.cross_entropy},
        "batch_size": 4,
        "accumulate": 2,
        "lr": 0.02,
        "optimizer": torch.optim.SGD,
        "scheduler": lambda optimizer, steps: torch.optim.lr_scheduler.LinearLR(optimizer),
        "augment": cf.Augment(),
        "task": "classify",
        "ignore_index": 255,
        "device": "cpu",
        "tuning": cf.Tuning(threads=1, layout="channels-first"),
    }
    rules = {"seconds": 0.05, "seeds": 1, "tries": [], "ladder": [], "metric": "loss"}
    data = golden.classes(16, (16, 16))
    found = cf.compare(golden.pooled, data, data, progress=False, **rules, **options)
    assert list(found.speedups) == ["progressive"]
    assert {(trial["lr"], trial["batch_size"]) for trial in found.data["trials"]} == {(0.02, 4)}


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_keeps_its_arguments_and_flags(name):
    assert name in surface.command_names()
    now, released = surface.command_line(name), RELEASED["commands"][name]
    assert now["positionals"] == released["positionals"]
    assert set(now["flags"]) >= set(released["flags"])


def test_the_command_tells_its_version():
    assert surface.printed("--version").split() == ["coarsefine", cf.__version__]


@pytest.fixture
def complaint(tmp_path, monkeypatch, capsys):
    """What a command says of data that does not exist, which it looks for after its options."""
    monkeypatch.chdir(tmp_path)

    def call(name, *flags, config=None):
        if config is not None:
            Path("options.yaml").write_text(yaml.safe_dump(config))
            flags = *flags, "--config", "options.yaml"
        capsys.readouterr()
        assert main([name, "absent.npz", *flags]) == 2
        return capsys.readouterr().err.partition("error:")[2]

    return call


def is_about_the_data(message):
    return "absent.npz" in message and "options.yaml" not in message


def as_flags(config):
    for key, value in config.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list) and key != "tries":
            yield from (f"--{flag}", *map(str, value))
        else:
            yield from (f"--{flag}", value if isinstance(value, str) else json.dumps(value))


def test_the_configs_have_every_key_and_a_wrong_one_would_show(complaint):
    released = {key for keys in RELEASED["config keys"].values() for key in keys}
    assert {key for config in CONFIGS.values() for key in config} == released
    for wrong in ({"no_such_key": 1}, {"batch_size": "many"}, {"method": {"name": "mge", "x": 1}}):
        assert not is_about_the_data(complaint("train", config=SHORT_RUN | wrong))


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("name", RELEASED["config keys"])
def test_every_option_is_accepted_in_a_config_and_as_a_flag(complaint, name, kind):
    config = {k: v for k, v in CONFIGS[kind].items() if k in RELEASED["config keys"][name]}
    if name == "compare":
        config.setdefault("seconds", 1)
    dashed = {key.replace("_", "-"): value for key, value in config.items()}
    for written in (config, dashed):
        message = complaint(name, config=written)
        assert is_about_the_data(message), message

    flags = RELEASED["commands"][name]["flags"]
    given = {key: value for key, value in dashed.items() if f"--{key}" in flags}
    if isinstance(given.get("ladder"), dict):  # Only a config can give one for each baseline.
        del given["ladder"]
    message = complaint(name, *as_flags(given))
    assert is_about_the_data(message), message


@pytest.mark.parametrize("name", METHODS)
def test_a_config_takes_every_option_of_a_method(complaint, name):
    parameters = RELEASED["python"][f"coarsefine.{METHODS[name]}"]["parameters"]
    options = {p["name"]: ast.literal_eval(p["default"]) for p in parameters}
    message = complaint("train", config=SHORT_RUN | {"method": {"name": name, **options}})
    assert is_about_the_data(message), message


def test_files_events_and_json_output_keep_their_keys(tmp_path):
    now = surface.written_keys(tmp_path)
    lost = {
        title: sorted(set(keys) - set(now.get(title, ())))
        for title, keys in RELEASED["written keys"].items()
    }
    assert {title: keys for title, keys in lost.items() if keys} == {}
