"""Ways to make something happen at one step of a run."""

from itertools import count

import torch.nn.functional as F


def at_step(step, action):
    calls = []

    def augment(x, y):
        calls.append(len(x) == 4)
        if sum(calls) == step and calls[-1]:
            action()
        return x, y

    return augment


def loss_that(act, at, probes=1):
    """Cross-entropy that does something else at one step, after the probe's whole batches."""
    steps = count(-probes)

    def loss(outputs, targets):
        value = F.cross_entropy(outputs, targets)
        due = outputs.requires_grad and len(targets) > 2 and next(steps) == at
        return act(value) if due else value

    return loss
