"""Two ideas of the ablation that need more than a schedule: an augmentation and a sampler."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import coarsefine as cf

SKIPPED = 0.5


class GrowingShift:
    """An augmentation whose shifts grow from none to those of `augment` over a run's steps."""

    def __init__(self, augment: cf.Augment, steps: float) -> None:
        self._augment, self._steps, self._calls = augment, steps, 0

    def __call__(self, inputs, targets):
        self._calls += 1
        shift = self._augment.shift * min(1, self._calls / self._steps)
        return replace(self._augment, shift=shift)(inputs, targets)


class SkippingSampler:
    """Leaves out half of the samples whose last loss was below the mean.

    That is how InfoBatch (Qin et al., 2024) prunes. Those that are kept get no extra weight.
    """

    def __init__(self, labels: torch.Tensor, batch_size: int) -> None:
        self._labels, self._batch_size = labels, batch_size
        self._losses = torch.ones(len(labels))
        self._waiting = self._batch = torch.zeros(0, dtype=torch.long)

    def __len__(self) -> int:
        return len(self._labels) // self._batch_size

    def __iter__(self):
        for _ in range(len(self)):
            if len(self._waiting) < self._batch_size:
                is_learned = self._losses < self._losses.mean()
                kept = (~is_learned | (torch.rand(len(is_learned)) >= SKIPPED)).nonzero()[:, 0]
                self._waiting = kept[torch.randperm(len(kept))]
            self._batch, self._waiting = self._waiting.tensor_split([self._batch_size])
            yield self._batch.tolist()

    def note_losses(self, model, inputs, logits) -> None:
        """A forward hook. The loader has no workers, so a step's batch is the last one drawn."""
        if logits.requires_grad and len(logits) == len(self._batch):
            labels = self._labels[self._batch]
            self._losses[self._batch] = F.cross_entropy(logits.detach(), labels, reduction="none")


def skipping_loader(model, inputs, labels, batch_size: int) -> DataLoader:
    inputs, labels = torch.as_tensor(inputs[:]), torch.as_tensor(labels[:]).long()
    sampler = SkippingSampler(labels, batch_size)
    model.register_forward_hook(sampler.note_losses)
    return DataLoader(TensorDataset(inputs, labels), batch_sampler=sampler)
