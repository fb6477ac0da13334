"""A hand-written loop that finds which half of an image is brighter, with a moving average."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf  # coarsefine

EDGE, COUNT, EPOCHS = (16, 32, 2) if "--tiny" in sys.argv else (64, 1024, 5)

torch.manual_seed(0)
labels = torch.arange(2 * COUNT) % 2
ramps = torch.linspace(-0.2, 0.2, EDGE) * (2 * labels - 1).view(-1, 1, 1, 1)
images = torch.randn(2 * COUNT, 1, EDGE, EDGE) + ramps
loader = DataLoader(TensorDataset(images[:COUNT], labels[:COUNT]), 16, shuffle=True)

body = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(4)
model = nn.Sequential(*body, nn.Flatten(), nn.Linear(8 * (EDGE // 4) ** 2, 2))
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
optimizer = cf.Muon(model.parameters())  # coarsefine
loader = cf.CoarseLoader(loader, model, optimizer, epochs=EPOCHS, average=average)  # coarsefine

for _ in range(EPOCHS):
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        average.update_parameters(model)

right = average.eval()(images[COUNT:]).argmax(1) == labels[COUNT:]
print(f"Accuracy {right.float().mean():.3f}")
