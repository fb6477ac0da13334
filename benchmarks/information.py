"""How well each parameter can be read from the boxes' power spectra, at each resolution.

No network is trained, so this shows what the data holds, whatever a short run learns of it.
"""

from argparse import Namespace

import h5py
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.run_setup import Setup


def features(box: torch.Tensor) -> torch.Tensor:
    """The log power of each redshift, in shells one fundamental mode wide."""
    edge = box.shape[-1]
    line = torch.fft.fftfreq(edge, 1 / edge)
    shells = torch.cartesian_prod(line, line, line).norm(dim=1).round().long()
    power = torch.fft.fftn(box, dim=(1, 2, 3)).abs().square().flatten(1)
    return torch.cat([shells.bincount(one)[1 : edge // 2 + 1].log() for one in power])


def errors(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The RMSE of a least-squares fit on the last fifth of the samples, fitted on the rest."""
    x, cut = np.c_[x, np.ones(len(x))], len(x) * 4 // 5
    weights = np.linalg.lstsq(x[:cut], y[:cut])[0]
    return np.sqrt(((x[cut:] @ weights - y[cut:]) ** 2).mean(0))


def run(setup: Setup, args: Namespace) -> dict:
    rows: dict[int, list[np.ndarray]] = {}
    with h5py.File(setup.dataset("boxes.h5")) as file:
        for counts in file["3Dmap"]:
            whole = torch.from_numpy(counts).float().movedim(-1, 0)
            for box in (F.avg_pool3d(whole, factor) for factor in (1, 2, 4)):
                rows.setdefault(box.shape[-1], []).append(features(box).numpy())
        names, targets = file["unitPar"].attrs["names"], file["unitPar"][:]
    found = {edge: errors(np.array(x), targets).round(3).tolist() for edge, x in rows.items()}
    return {edge: dict(zip(names, own, strict=True)) for edge, own in found.items()}
