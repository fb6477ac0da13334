"""The races against programs that are not installed, with stand-ins in their place."""

import json
import sys
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import command
from benchmarks.peers import nnunet_race, nnunet_run
from benchmarks.run_setup import Setup

pytestmark = pytest.mark.filterwarnings("ignore")


class Denoiser(nn.Module):
    def __init__(self, *sizes, channel_mult):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x, clean_share):
        return self.conv(x) * clean_share[:, None, None, None]


def telescoping_loss(model, loader, levels, batch_size0, scale):
    total, first = 0, round(1 / scale)
    for level, (clean, _) in enumerate(islice(loader, levels + 1)):
        noise, share = torch.randn_like(clean), torch.rand(len(clean))
        noisy = noise.lerp(clean, share[:, None, None, None])
        for sign, gap in [(1, first << level), (-1, first << level + 1)][: 1 + (level < levels)]:
            output = model(noisy[..., ::gap, ::gap], share)
            total += sign * F.mse_loss(output, clean[..., ::gap, ::gap])
    return total


def test_our_gradient_is_that_of_a_telescoping_sum_written_by_hand(monkeypatch, capsys, tmp_path):
    script = SimpleNamespace(train_multiscale_loss_denoising=telescoping_loss)
    monkeypatch.setitem(sys.modules, "train_denoising", script)
    monkeypatch.setitem(sys.modules, "multiscale.models", SimpleNamespace(UNetModel=Denoiser))
    assert command.main(["mge-authors", "--tiny", "--tasks=denoising", f"--clone={tmp_path}"]) == 0
    gradients, *runs = json.loads(capsys.readouterr().out).values()
    assert gradients["difference"] < 1e-5
    assert len(runs) == 4 and all(0 < run["error"] < 5 for run in runs)


def test_coarsefine_gets_a_tenth_of_nnunets_time(monkeypatch, capsys):
    def nnunet(words, **_):
        return 'log\n{"dice": 0.5}' if "--scored" in words else 'log\n{"seconds": 2}'

    monkeypatch.setattr(nnunet_race, "subprocess", SimpleNamespace(check_output=nnunet))
    monkeypatch.setattr(nnunet_race, "dice_in", lambda _, seconds, seed: {"seconds": seconds})
    assert command.main(["nnunet", "--tiny", "--python=python"]) == 0
    theirs, *_, ours = json.loads(capsys.readouterr().out).values()
    assert theirs == {"dice": 0.5} and ours == {"seconds": 2 * nnunet_race.STEPS / 10}


def test_nnunet_gets_each_volume_with_its_mask_and_our_split(tmp_path):
    data, raw = Setup.tiny_in(tmp_path).dataset("atrium"), tmp_path / "raw"
    split = nnunet_run.copy_cases(data, raw)
    assert [len(names) for names in split.values()] == [8, 2]
    images, masks = (sorted(one.iterdir()) for one in sorted((data / "val").iterdir()))
    assert (raw / "imagesTr/val1_0000.nii").read_bytes() == images[1].read_bytes()
    assert (raw / "labelsTr/val1.nii").read_bytes() == masks[1].read_bytes()
