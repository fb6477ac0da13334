"""A Lightning module that tells bright images from dark ones, with early stopping."""

import sys

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from coarsefine.lightning import CoarseToFine  # coarsefine

EDGE, COUNT, EPOCHS = (16, 16, 2) if "--tiny" in sys.argv else (64, 512, 20)


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        body = nn.Conv2d(1, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        self.network = nn.Sequential(*body, nn.Flatten(), nn.Linear(16, 2))

    def training_step(self, batch):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def loader() -> DataLoader:
    labels = torch.arange(COUNT) % 2
    images = torch.randn(COUNT, 1, EDGE, EDGE) + labels.view(-1, 1, 1, 1)
    return DataLoader(TensorDataset(images, labels), 8)


callbacks: list[pl.Callback] = [pl.callbacks.EarlyStopping("accuracy", mode="max")]
callbacks.append(CoarseToFine())  # coarsefine
trainer = pl.Trainer(
    max_epochs=EPOCHS, callbacks=callbacks, logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), loader(), loader())
print(f"Accuracy {trainer.callback_metrics['accuracy']:.3f}")
