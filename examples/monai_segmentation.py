"""Segments a ball in noisy volumes of differing sizes, with MONAI's data set, network and loss."""

import sys

import torch
from monai import data, losses, networks, transforms

import coarsefine as cf  # coarsefine

EDGE, COUNT, STEPS = (16, 4, 4) if "--tiny" in sys.argv else (64, 40, 300)


def scan() -> dict[str, torch.Tensor]:
    grid = (EDGE + torch.randint(EDGE // 2, (3,))).tolist()
    cells = torch.stack(torch.meshgrid(*(torch.linspace(0, 1, n) for n in grid), indexing="ij"))
    label = (cells - 0.25 - 0.5 * torch.rand(3, 1, 1, 1)).norm(dim=0, keepdim=True) < 0.15
    return {"image": 100 * label + 80 * torch.randn(1, *grid), "label": label.float()}


torch.manual_seed(0)
normalise = transforms.NormalizeIntensityd("image")
train, val = (data.Dataset([scan() for _ in range(n)], normalise) for n in (COUNT, COUNT // 4))
model = networks.nets.UNet(3, 1, 2, channels=(8, 16, 32), strides=(2, 2), num_res_units=1)
loss = losses.DiceCELoss(to_onehot_y=True, softmax=True)

run = cf.fit(
    model, train, val, keys=("image", "label"), patch=EDGE, loss=loss, steps=STEPS
)  # coarsefine
print(f"Dice {run.metrics['dice']:.3f} after {run.seconds:.0f} s")
