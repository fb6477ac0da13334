"""A Lightning module that notes what it is given."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F


class Module(pl.LightningModule):
    def __init__(self, net, keys=(0, 1)):
        super().__init__()
        self.net, self.at, self.edges, self.scores = net, keys, [], []

    def training_step(self, batch):
        self.edges.append(batch[self.at[0]].shape[-1])
        return F.cross_entropy(self.net(batch[self.at[0]]), batch[self.at[1]])

    def validation_step(self, batch):
        self.scores.append((self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)
