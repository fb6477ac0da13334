"""Every benchmark at its tiny size, and their command. No timing's value is checked."""

import json
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launching import torchrun

from benchmarks import command, internals, large_samples, papers, rules
from benchmarks.ablation.variants import SUBJECTS
from benchmarks.peers import timm_run
from benchmarks.run_setup import RESULTS, Setup
from benchmarks.scoreboard import runs
from benchmarks.scoreboard.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
MANUAL = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/benchmarks*.md"))
pytestmark = pytest.mark.filterwarnings("ignore")


def published():
    return {path: path.read_bytes() for path in RESULTS.rglob("*.*")}


@pytest.fixture
def say(capsys):
    """Runs the command, and returns its output or its error message."""

    def call(*words, status=0):
        before = published()
        assert command.main(list(map(str, words))) == status
        assert published() == before
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


@pytest.fixture
def tiny(say):
    """Runs a benchmark at its tiny size, and returns its strict JSON."""
    return lambda *words: json.loads(say(*words, "--tiny"), parse_constant=pytest.fail)


def test_help_lists_every_benchmark_without_importing_torch():
    words = sys.executable, "-X", "importtime", "-m", "benchmarks", "--help"
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
    assert all(f"  {name} " in done.stdout for name in command.BENCHMARKS)
    assert "torch" not in done.stderr


def test_the_manual_gives_a_valid_command_for_every_benchmark():
    named = set()
    for line in re.findall(r"python -m benchmarks ([a-z][^`\n]*)", MANUAL.replace("\\\n", "")):
        name, *words = shlex.split(line, comments=True)
        module = command.import_module(f"benchmarks.{command.BENCHMARKS[name].module}")
        command._parser(name, module).parse_args(words)
        named.add(name)
    assert named == set(command.BENCHMARKS)


def test_only_one_module_imports_what_is_not_public():
    sources = (ROOT / "benchmarks").rglob("*.py")
    found = [
        p.name for p in sources if re.search(r"(from|import) coarsefine\.", p.read_text("utf-8"))
    ]
    assert found == ["internals.py"]


def test_what_is_missing_is_named(say, tmp_path, monkeypatch):
    assert "holds imagenette128" in say("efficiency", status=1)
    assert "holds ecg.npz" in say("ablation", "--workloads=ecg", "--data", tmp_path, status=1)
    assert "--data" in say("scoreboard", "--retime", status=1)
    assert "holds atrium" in say("scoreboard", "--retime", "--data", tmp_path, status=1)
    assert ".venv" in say("scoreboard", "--timm", tmp_path, status=1)
    monkeypatch.setattr("benchmarks.gpu.choose_device", lambda *_: torch.device("cpu"))
    assert "needs a GPU" in say("gpu", status=1)
    monkeypatch.setitem(sys.modules, "monai", None)
    monkeypatch.delitem(sys.modules, "benchmarks.peers.monai_race", raising=False)
    assert "the package monai" in say("monai", status=1)


def test_the_stored_runs_give_the_published_gains(say, tmp_path):
    plot, readme = tmp_path / "plot.png", (ROOT / "README.md").read_text("utf-8")
    scoreboard, papers = say("scoreboard", "--table", "--plot", plot), say("papers", "--table")
    gains = re.findall(r"\| (\*\*.*?\*\*)", scoreboard)
    assert len(gains) > len(WORKLOADS) and plot.read_bytes().startswith(b"\x89PNG")
    assert all(gain in MANUAL for gain in gains)
    repeated = [line for line in readme.splitlines() if "×**" in line]
    assert len(repeated) > 3
    for line in repeated:
        (row,) = (one for one in scoreboard.splitlines() if one.startswith(line.split(" |")[0]))
        assert re.findall(r"\*\*.*?\*\*", line) == re.findall(r"\*\*.*?\*\*", row)
        (seconds, grid), cells = line.split(" | ")[1:3], row.split(" | ")
        assert (seconds, grid) == (cells[3], cells[4].split(";")[0])
    gains = re.findall(r"\| (?:mrmf|defaults|mge|streaming|stored) (.*)", papers)
    assert len(gains) == 8 and all(gain in MANUAL for gain in gains)
    curves = re.findall(r"\S+ in \d+ s \(.*?\)", say("budgets", "--table"))
    assert len(curves) == 12 and all(cell in MANUAL for cell in curves)
    races = [line.split(" | ", 1)[1] for line in say("mge-authors", "--table").splitlines()[2:]]
    assert len(races) == 4 and all(race in MANUAL for race in races)
    pairs = [line.split(" | ", 2)[2] for line in say("rules", "--table").splitlines()[2:]]
    assert len(pairs) == len(rules.TRIALS) and all(pair in MANUAL for pair in pairs)


@pytest.mark.parametrize("name", ["ablation", "work-units", "monai"])
def test_the_stored_runs_are_read_without_data(name, say, tmp_path):
    table = say(name, "--table", "--out", tmp_path / "out.json")
    assert table.count("\n") > 12 and "not run" not in table
    assert json.loads((tmp_path / "out.json").read_text("utf-8"))


@pytest.mark.parametrize("name", ["imagenette", "nuclei"])
def test_scoreboard(name, tiny):
    found = tiny("scoreboard", "--workloads", name)[name]
    assert found["adamw"]["setting"]["steps"] == 6 and 0 <= found["convergence"]["6"] <= 1
    assert len(found["total_gain"]["seeds"]) == len(found["method_gain"]["seeds"]) == 1


def test_a_scoreboard_row_with_an_expert(tiny):
    found = tiny("scoreboard", "--workloads", "darcy-flow")["darcy-flow"]
    assert len(found["expert_gain"]["seeds"]) == 1 and found["grids"] == ["full"]


def test_a_noisy_row_compares_losses_and_gives_no_ratio(tiny):
    found = tiny("scoreboard", "--workloads", "solar")["solar"]
    assert set(found["losses"]) == {"adamw", "same-optimizer", "product"}
    assert all(loss["median"] > 0 for loss in found["losses"].values())
    assert not any(name.endswith("_gain") for name in found)


def test_detection_and_diffusion(tiny):
    found = tiny("scoreboard", "--workloads=blood", "--arms", "same-optimizer", "product")["blood"]
    assert len(found["method_gain"]["seeds"]) == 1 and found["metric"] == "map"
    assert all(runs[0]["loss"] > 0 for runs in tiny("diffusion").values())


def test_the_time_around_training(tiny):
    found = tiny("around", "--parts", "commands", "predicting")
    assert 0 < found["large"]["evaluation's share of train"] < 1
    dices = [way["dice"] for way in found["predicting"]["too large"].values()]
    assert len(dices) == 3 and max(dices) - min(dices) < 0.1


def test_budgets(tiny):
    first, second = tiny("budgets", "--workloads", "darcy-flow")["darcy-flow"]["curve"]
    assert second["seconds"] == 3 * first["seconds"] and second["quality"] > 0


def test_rules(tiny):
    names = "refitting-means", "thin-classes"
    found = tiny("rules", "--rules", *names)
    assert found.keys() == {rules.key(name, arm, 0) for name in names for arm in rules.ARMS}
    assert all(run["quality"] > 0 and "steps on" in run["stages"] for run in found.values())
    for trial in rules.TRIALS.values():
        assert all(getattr(internals.planner_constants, k) != x for k, x in trial.without.items())


def test_large_images(tiny):
    found = tiny("large-images")["vessels"]
    assert found["grid"] == "full" and min(found["defaults"], found["1/2"]) >= 0


@pytest.mark.parametrize("name", ["denoise", "fine-tuning", "heart", "imagenette224", "neuron"])
def test_the_other_workloads_train(name, tmp_path):
    board = runs.Runs(name, WORKLOADS[name], Setup.tiny_in(tmp_path), ["steps"])
    result = board.result(runs.Job.of("adamw", 0, board.workload.baselines["adamw"].tries[0], 1))
    assert result.steps_taken == 1 and result.quality >= 0


def test_timm_is_given_a_setting_and_its_accuracy_is_read(tmp_path, monkeypatch, capsys):
    """timm is not installed, so a stand-in takes the place of its training script."""

    def main():
        flags.extend(sys.argv)
        assert script.create_model()(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
        script.train_one_epoch()
        script.validate()

    def in_this_process(words, **_):
        timm_run.main(list(map(str, words[3:])))
        return capsys.readouterr().out

    unused = dict.fromkeys(["create_dataset", "create_loader", "train_one_epoch"], dict)
    flags, script = [], SimpleNamespace(main=main, validate=lambda: {"top1": 75}, **unused)
    monkeypatch.setitem(sys.modules, "train", script)
    monkeypatch.setitem(
        sys.modules, "timm.optim.muon", SimpleNamespace(zeropower_via_newtonschulz=dict)
    )
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(runs, "subprocess", SimpleNamespace(check_output=in_this_process))
    setup = Setup.tiny_in(tmp_path)
    board = runs.Runs("imagenette", WORKLOADS["imagenette"], setup, ["steps"], timm=tmp_path)
    job = runs.Job("timm", 0, lr=0.02, batch_size=64, flags="--first-size 96", steps=40)
    assert vars(board.result(job)) == vars(runs.Result(0.75, 40))
    assert "--lr 0.02" in " ".join(flags) and "--train-img-sizes 96 128" in " ".join(flags)


@pytest.mark.parametrize(("name", "method"), [("flattened", "mrmf"), ("darcy", "mge")])
def test_papers(name, method, tiny):
    arms = tiny("papers", "--workloads", name)[name]["arms"]
    assert arms[method].keys() == {"setting", "steps", "seconds", "gain"}
    assert "gain" not in arms["adamw"]


def test_a_layer_parallel_arm_is_timed_on_two_ranks_with_the_result_of_one_process(tmp_path):
    workload, arms = papers.CLAIMS["resnet110"]
    board = runs.Runs(
        "deep", replace(workload, baselines=arms), Setup.tiny_in(tmp_path), runs.UNITS
    )
    setting, steps = arms["streaming"].tries[0], board.workload.timing_steps
    counted = board.result(runs.Job.of("streaming", 0, setting, steps))
    timed = board.result(runs.Job.of("streaming", 0, setting, seconds=1))
    assert timed.steps_taken == steps and timed.stage_seconds > 0 == counted.stage_seconds
    assert timed.loss == pytest.approx(counted.loss, rel=0.02)


def test_monai(tiny):
    found = tiny("monai")
    scored = [name for name, run in found.items() if 0 <= run.get("dice", -1) <= 1]
    assert [name.split()[0] for name in scored] == 2 * ["MONAI,"] + 2 * ["coarsefine"]


def test_ablation(tiny):
    variants = list(SUBJECTS["imagenette"].variants)[-2:]
    variants += ["That, with early layers frozen at the end", "Early layers frozen at the end"]
    found = tiny("ablation", "--workloads", "imagenette", "ecg", "--variants", *variants)
    rows = {name: own for one in found.values() for name, own in one["variants"].items()}
    assert sorted(rows) == sorted(variants)
    assert all(0 <= run["quality"] <= 1 and run["loss"] > 0 for [run] in rows.values())


def test_efficiency(tiny):
    found = tiny("efficiency")
    assert list(found["levels"]) == ["16", "24", "32", "40", "48", "64"]
    assert found["levels"]["64"].keys() == {"step_seconds", "share_of_peak"}
    assert "gain_over_stock" in found


def test_larger_batches(tiny):
    [small], [large] = tiny("larger-batches").values()
    assert small["steps"] > large["steps"] and 0 <= large["accuracy"] <= 1


def test_large_samples(tiny, monkeypatch):
    """Its commands run in this process, to spare six imports of torch."""

    def in_this_process(folder, *words):
        assert internals.command(list(map(str, words))) == 0
        return {"command": words[0]}

    monkeypatch.setattr(large_samples, "measured", in_this_process)
    trained, *predicted = tiny("large-samples").values()
    assert trained["data_gb"] == 2 * 40**3 * 5 / 1e9 and 0 <= trained["dice"] <= 1
    assert predicted == 2 * [{"command": "predict"}]


def test_a_commands_memory_is_measured(tmp_path, capfd):
    found = large_samples.measured(tmp_path, "--help")
    assert 0 <= found["own_gb"] <= found["resident_gb"] and found["resident_gb"] > 0


def test_small_files(tiny):
    assert tiny("small-files").keys() == {"files", "png", "jpg"}


def test_information(tiny):
    found = tiny("information")
    assert list(found) == ["16", "8", "4"]
    assert len(found["16"]) == 4 and all(error > 0 for error in found["16"].values())


def test_work_units(tiny):
    arms = "summed batch", "batch of one", "adaptive", "restricted inputs"
    found = tiny("work-units", "--tasks=deblur", "--networks=espcn", "--arms", *arms)
    baseline, control, adaptive, restricted = found["deblur"]["espcn"].values()
    assert baseline["lead"]["median"] == 0 and 5 < baseline["psnr"]["median"] < 50
    assert control["saving"] == pytest.approx(2 * 15 / 7)
    assert adaptive["psnr"] != restricted["psnr"]


def test_mesh_free(tiny):
    found = tiny("mesh-free")
    assert [layer["weights"] for layer in found.values()] == [51_409, 3_857, 263_313]
    assert all(0 < layer["errors"][0]["32×32"] < 5 for layer in found.values())


def test_agreement(tiny):
    ordinary, _, mesh_free = tiny("agreement")["medians"].values()
    assert ordinary["decimate: cosine"] < mesh_free["decimate: cosine"] <= 1


def test_gpu(tiny):
    races = tiny("gpu")["races"]
    assert [race["grid"] for race in races] == [[32, 32], [16, 16, 16]]
    assert all(race["total_gain"]["auto"]["over"] == "plain-adamw" for race in races)


def test_make_gpu_limits_its_commands_to_under_ten_minutes():
    makefile = (Path(__file__).parents[2] / "Makefile").read_text()
    commands = makefile.partition("\ngpu:")[2].partition("\n\n")[0].splitlines()[1:]
    assert 0 < sum(int(line.partition("$(WITHIN)")[2].split()[0]) for line in commands) < 600


def test_projection(tiny):
    gains = [round(one["gain_at_equal_steps"], 1) for one in tiny("projection")["gpus"].values()]
    assert gains == [2.3, 2.1, 1.8]


def test_the_benchmarks_of_two_ranks(tmp_path):
    torchrun(2, Path(__file__).with_name("on_two_ranks.py"), str(tmp_path))
    found = {path.stem: json.loads(path.read_text("utf-8")) for path in tmp_path.glob("*.json")}
    assert set(found) == {name for name, one in command.BENCHMARKS.items() if one.ranks == 2}
    assert len(found["ranks"]["samples_a_second"]) == 7
    assert found["exchange"]["time_over_ddp"] > 0
    speedups = found["layer-throughput"]["speedups"]
    assert len(speedups) == 8 and speedups["one thread"]["median"] == 1
    arms = found["layer-accuracy"]["arms"]
    assert all(0 <= arm["accuracy"]["median"] <= 1 for arm in arms.values())
    assert arms["serial"]["sent_gb"]["median"] == 0 < arms["{}"]["sent_gb"]["median"]
