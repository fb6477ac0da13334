"""The docs: every example runs, with small data and a small budget, and every link holds."""

import re
import shlex
import shutil
from collections import OrderedDict
from pathlib import Path

import lightning
import nibabel
import pytest
import torch
import torch.nn.functional as F
from helpers import CONV, POOL, bright_or_dark, class_folders, dense, mask_folders, waves
from lightning_module import Module
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf
from coarsefine.cli.main import main
from coarsefine.config.budget import Budget

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = IMAGES, VOLUMES = ROOT / "docs/tutorial.md", ROOT / "docs/tutorial-volumes.md"
SMALL = {
    "compare": ["--seconds=0.2", "--seeds=1", "--tries=[]", "--jobs=1", "--ladder", "2"],
    "simulate": ["--samples=10"],
    "doctor": ["--edge=16"],
}
COMMAND = r"^(?:torchrun.* -m )?coarsefine (.*)"
pytestmark = pytest.mark.filterwarnings("ignore")


def examples(language, containing=""):
    return [
        pytest.param(page.stem, text, id=f"{page.stem}-{number}")
        for page in PAGES
        if page not in TUTORIALS
        for number, text in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
        )
        if re.search(containing, text, re.M)
    ]


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    """A budget of seconds stays one, so that its examples are planned by timing."""

    def shortened(*budgets, given=Budget.of):
        budget = given(*budgets)
        return Budget("seconds", min(budget.amount, 0.3)) if budget.timed else Budget("steps", 6)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Budget, "of", shortened)


@pytest.fixture
def folders(tmp_path, page):
    for name in ("DATA", "IMAGES", "INPUT", "IMAGENETTE", "PHOTOS", "NOISY"):
        class_folders(tmp_path / name, ("a", "b", "c"), count=4)
    if page == "large-samples":
        shutil.rmtree(tmp_path / "DATA")
        mask_folders(tmp_path / "DATA", count=4)
        shutil.copytree(tmp_path / "DATA" / "images", tmp_path / "SCANS")
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")


def classifier(dims=2):
    layers = {
        f"layer{n}": nn.Sequential(CONV[dims](4 if n > 1 else 1, 4, 3, padding=1), nn.ReLU())
        for n in (1, 2, 3)
    }
    head = nn.Sequential(POOL[dims](1), nn.Flatten(), nn.Linear(4, 2))
    return nn.Sequential(OrderedDict(**layers, head=head))


@pytest.mark.parametrize(("page", "text"), examples("python"))
def test_python(page, text, monkeypatch):
    quick, compare = {"seconds": 0.2, "seeds": 1, "tries": [], "ladder": [2]}, cf.compare
    monkeypatch.setitem(vars(cf), "compare", lambda *data, **how: compare(*data, **how | quick))
    dims, clean = 3 if page == "progressive" else 2, waves(8, (64, 64))
    data = bright_or_dark(8, (16,) * 3 if dims == 3 else (64, 64))
    names = {"cf": cf, "torch": torch, "F": F, "lightning": lightning, "make_model": classifier}
    names["model"] = dense(outputs=1) if page == "restoration" else classifier(dims)
    names["upscaler"] = nn.Sequential(nn.Upsample(scale_factor=4), dense(outputs=1))
    names["module"], names["loader"] = Module(classifier()), DataLoader(TensorDataset(*data), 4)
    names |= dict.fromkeys(["clean", "val_clean", "measured", "val_measured"], clean)
    names |= dict.fromkeys(["train", "val"], data)
    names |= dict(zip(["inputs", "targets", "val_inputs", "val_targets"], 2 * data, strict=True))
    exec(text, {} if page == "README" else names)  # The README's example is complete.


def run_commands(text):
    """On one rank. The distributed tests start several."""
    for line in re.findall(COMMAND, text, re.M):
        words = shlex.split(re.sub(r"--workers \d+", "", line), comments=True)
        if words[0] == "train":
            shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        assert main([*words, *SMALL.get(words[0], [])]) == 0, line


@pytest.mark.parametrize(("page", "text"), examples("sh", COMMAND))
def test_commands(text, folders):
    run_commands(text)


def run_tutorial(page, size, tiny_size):
    """Run the page from top to bottom, with less data."""
    whole = page.read_text("utf-8")
    assert size in whole
    for language, text in re.findall("```(python|sh)\n(.*?)```", whole, re.S):
        if language == "sh":
            run_commands(text)
        else:
            exec(text.replace(size, tiny_size), {})


def test_the_tutorial_on_images():
    run_tutorial(IMAGES, ": 300", ": 7")
    assert len(Path("guesses.csv").read_text().splitlines()) == 7
    assert Path("runs/shapes/report.html").exists()


def test_the_tutorial_on_volumes():
    run_tutorial(VOLUMES, "[20, 20, 10]", "[2, 2, 1]")
    scan, mask = (nibabel.load(f"{folder}/case20.nii.gz") for folder in ("new-scans", "masks"))
    assert mask.shape == scan.shape
    assert (mask.affine == scan.affine).all()
    assert Path("runs/organs/report.html").exists()


@pytest.mark.parametrize(("page", "text"), examples("yaml"))
def test_configs(page, text, folders):
    Path("c.yaml").write_text(text)
    command = "compare" if page == "compare" else "train"
    assert main([command, "DATA", "--config=c.yaml", "--out=r", *SMALL.get(command, [])]) == 0


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
