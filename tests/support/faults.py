"""Ways to make something happen at one step of a run."""

from itertools import count

import torch.nn.functional as F


def at_step(step, action):
    """An augmentation that calls `action` at one of the batches of 4."""
    steps = count(1)

    def augment(x, y):
        if len(x) == 4 and next(steps) == step:
            action()
        return x, y

    return augment


def loss_that(act, at, probes=1):
    """Cross-entropy that does something else from one step on, after the probe's whole batches."""
    steps = count(-probes)

    def loss(outputs, targets):
        value = F.cross_entropy(outputs, targets)
        due = outputs.requires_grad and len(targets) > 2 and next(steps) >= at
        return act(value) if due else value

    return loss
