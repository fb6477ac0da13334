"""Fine-tunes a pretrained ResNet-50 with mixup: python examples/fine_tuning.py FOLDER

FOLDER has train/ and val/, each with a folder of images for each class. --tiny downloads and reads
nothing: it trains a small network on noise.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from transformers import ResNetConfig, ResNetForImageClassification

import coarsefine as cf  # coarsefine


def images(folder: Path) -> list[tuple[torch.Tensor, int]]:
    def read(file: Path) -> torch.Tensor:
        pixels = np.array(Image.open(file).convert("RGB").resize((128, 128)))
        return (torch.from_numpy(pixels).permute(2, 0, 1) / 255 - 0.45) / 0.225

    classes = enumerate(sorted(folder.iterdir()))
    return [(read(file), label) for label, own in classes for file in sorted(own.iterdir())]


def mixup(samples):
    inputs, labels = default_collate(samples)
    labels, share = F.one_hot(labels, classes).float(), np.random.beta(0.2, 0.2)
    return inputs.lerp(inputs.roll(1, 0), share), labels.lerp(labels.roll(1, 0), share)


if "--tiny" in sys.argv:
    train = val = [(torch.randn(3, 32, 32), n % 2) for n in range(16)]
    classes, steps = 2, 3
    sizes = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], num_labels=classes)
    model = ResNetForImageClassification(sizes)
else:
    train, val = (images(Path(sys.argv[1], split)) for split in ("train", "val"))
    classes, steps = 1 + train[-1][1], 100
    model = ResNetForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=classes, ignore_mismatched_sizes=True
    )

loader = DataLoader(train, 16, shuffle=True, collate_fn=mixup)
run = cf.fit(model, loader, val, steps=steps)  # coarsefine
print(f"Accuracy {run.metrics['accuracy']:.3f} after {run.seconds:.0f} s")
