"""Runs that the tests repeat on one rank and on several. Under torchrun it saves each result."""

import os
import sys
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from helpers import bright_or_dark, dense, fit, flat, waves, weights
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset, default_collate

import coarsefine as cf
from coarsefine.data import pyramid
from coarsefine.estimators import multilevel
from coarsefine.estimators.allocation import allocate
from coarsefine.executors import buckets
from coarsefine.runtime import distributed
from coarsefine.training.checkpointer import Checkpointer

X, Y = bright_or_dark(35)
X = X + 3 * waves(35)
DATA, VAL = (X, Y), (X[:11].flip(2), Y[:11].roll(1))
SHARED = {"batch_size": 7, "steps": 24, "optimizer": torch.optim.SGD, "lr": 0.01}
FUSING = {"aligned": cf.MRMF(2, dense_share=0.2), "published": cf.MRMF(2, fusion="published")}


def net(seed=0):
    """No batch norm and no dropout, and one weight that is never used."""
    torch.manual_seed(seed)
    body = nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.AvgPool2d(4), nn.Flatten()
    model = nn.Sequential(*body, nn.Linear(256, 2))
    model.unused = nn.Parameter(torch.ones(3))
    return model.double()


def deep(seed=0, dropout=0.1):
    """For samples of 16×16, with batch norm, in-place operations and a flattened head."""
    torch.manual_seed(seed)
    blocks = [(nn.Conv2d(n, 3, 3, n // 2 + 1, 1), nn.BatchNorm2d(3), nn.ReLU(True)) for n in (1, 3)]
    head = nn.Conv2d(3, 2, 3, 2, 1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(32, 2)
    return nn.Sequential(*blocks[0], *blocks[1], *head).double()


def result(model, *data, **options):
    run = fit(model, *(data or (DATA, VAL)), **SHARED | options)
    return {"weights": weights(model), "metrics": run.metrics, "summary": run.summary}


def ignored_labels():
    labels = (X[:, 0] > 0).long()
    labels[::2, 4:] = labels[3] = 255
    return result(dense(outputs=2).double(), (X, labels), (X[:5], labels[:5]), ignore_index=255)


def patches():
    inputs = [X[n, :, : 6 + n, : 14 - n] for n in range(5)]
    cases = inputs, [(x[0] > 0).long() for x in inputs]
    return result(
        dense(outputs=2).double(), cases, cases, patch=6, loss="cross-entropy", method="plain"
    )


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, divided):
        self.world = distributed.world() if divided else distributed.SINGLE_PROCESS

    def __iter__(self):
        return ((X[n], Y[n]) for n in range(self.world.rank, 13, self.world.size))


def streams(divided):
    """One step of all samples but the last, and an evaluation on all of them."""
    return result(net(), Rows(divided), Rows(divided), steps=1, batch_size=12, method="plain")


class AurocOfLogits(torchmetrics.classification.MulticlassAUROC):
    """torchmetrics takes a batch for probabilities if its logits all happen to lie in [0, 1]."""

    def update(self, logits, labels):
        super().update(logits.softmax(1), labels)


def own_metrics(val=VAL):
    metrics = {"auroc": AurocOfLogits(num_classes=2), "ce": F.cross_entropy}
    return result(net(), DATA, val, metrics=metrics, evaluations=3)


def uncached(data, divided=False, **options):
    """A loader whose collation keeps it from being cached."""
    group, dataset = distributed.world(), TensorDataset(*data)
    sampler = (
        DistributedSampler(dataset, group.size, group.rank, shuffle=False) if divided else None
    )
    return DataLoader(dataset, sampler=sampler, collate_fn=lambda b: default_collate(b), **options)


def loader():
    """Its last batch is short."""
    return result(net(), uncached(DATA, batch_size=8), uncached(VAL, batch_size=4), batch_size=None)


def distributed_train():
    train = uncached((X[:30], Y[:30]), divided=True, batch_size=6 // distributed.world().size)
    return result(net(), train, VAL, batch_size=None, method=FUSING["aligned"])


def distributed_val():
    return result(net(), DATA, uncached(VAL, divided=True, batch_size=2))


def own_step():
    """It has a parameter outside the model, which starts differently on each rank."""

    def step(model, batch):
        outputs = gain * model(batch["image"])
        return {"loss": F.cross_entropy(outputs, batch["label"]), "size": outputs.abs().mean()}

    gain = nn.Parameter(torch.tensor(1.0 + distributed.world().rank).double())
    train, val = ({"image": x, "label": y} for x, y in (DATA, VAL))
    found = result(net(), train, val, step=step, method=FUSING["aligned"])
    return found | {"weights": found["weights"] | {"gain": gain.detach()}}


def in_buckets(run):
    """Every tensor but the first is a bucket of its own."""
    with patch.multiple(buckets, BUCKET_BYTES=1, LAST_BYTES=0):
        return run()


class Irregular(nn.Module):
    """One layer gets two gradients in a backward pass, and one gets none from most samples."""

    def __init__(self):
        super().__init__()
        self.body = net().to(memory_format=torch.channels_last)
        self.rare, self.twice = nn.Linear(2, 2).double(), nn.Linear(2, 2).double()

    def forward(self, x):
        y = self.body(x)
        for _ in range(2):
            y = checkpoint(self.twice, y, use_reentrant=True) if y.requires_grad else self.twice(y)
        is_rare = x[:, 0, 0, :1] > 2.5
        return y + is_rare * self.rare(y) if is_rare.any() else y


def irregular():
    with warnings.catch_warnings(action="ignore"):  # The probe sees no gradient for the rare layer.
        options = {"method": cf.Progressive([2]), "accumulate": 2, "steps": 8}
        return in_buckets(lambda: result(Irregular(), **options))


def wrapped():
    model = plain = net()
    if distributed.world().size > 1:
        model = nn.parallel.DistributedDataParallel(plain)
    return result(model, method=cf.Progressive([2]), steps=4) | {"weights": weights(plain)}


def overlap():
    """For each step, how many messages had left when the first layer got its gradient."""
    model, counts, start = net(), [], distributed.ProcessGroup.start_all_reduce
    model[0].weight.register_hook(lambda _: counts.append(sent.call_count))
    with patch.object(
        distributed.ProcessGroup, "start_all_reduce", autospec=True, side_effect=start
    ) as sent:
        model.register_forward_pre_hook(lambda *_: sent.reset_mock())
        in_buckets(lambda: result(model, method="plain", steps=3))
    return counts[-3:]


def wrapped_with_shared_norms():
    """The ranks have unlike numbers of samples and of labels. One process has the plain model."""
    labels, model = (X[:, 0] > 0).long(), dense(outputs=2)
    labels[::2, 4:] = 255
    plain = model = nn.Sequential(model[0], nn.BatchNorm2d(8), *model[1:]).double()
    if distributed.world().size > 1:
        model = nn.parallel.DistributedDataParallel(plain)
        plain[1] = nn.SyncBatchNorm(8).double()  # On a CPU the wrapper would refuse it.
    found = result(
        model, (X, labels), (X[:5], labels[:5]), ignore_index=255, method="plain", steps=4
    )
    assert not any("forward" in vars(module) for module in model.modules())
    return found | {"weights": weights(plain)}


ALIKE = {
    "buckets and ignored labels": lambda: in_buckets(ignored_labels),
    "buckets and irregular gradients": irregular,
    "wrapped, with a resized head": wrapped,
    "wrapped, with shared norms": wrapped_with_shared_norms,
    "own step": own_step,
    "a stream": lambda: streams(False),
    "a stream that divides itself": lambda: streams(True),
    "patches": patches,
    "clipped and averaged": lambda: result(net(), clip=0.1, average=True, evaluations=3),
    **{name: lambda m=name: result(net(), method=m) for name in ("plain", "progressive", "mrt")},
    **{name: lambda m=method: result(net(), method=m) for name, method in FUSING.items()},
    "in turn": lambda: result(net(), method=cf.MRMF(1, dense_share=0.2, concurrent=False)),
    "plateau": lambda: result(net(), method=cf.MRMF(1, patience=1, threshold=0.9), steps=60),
    "adamw": lambda: result(net(), optimizer=None, augment=cf.Augment()),
    "muon": lambda: result(net(), optimizer="muon", method=FUSING["aligned"]),
    "mge": lambda: result(net(), method=cf.MGE(allocation="published"), augment=cf.Augment()),
    "full-multiscale": lambda: result(net(), method=cf.FullMultiscale(2, schedule="published")),
    "windows": lambda: result(dense(outputs=1).double(), (X, X.sin()), method=cf.Windows([8, 12])),
    "other seeds": lambda: result(net(seed=distributed.world().rank)),
    "vectors": lambda: result(net(), (X, X.mean((1, 3))[:, :2]), (X[:2], X[:2, 0, 0, :2])),
    "ignored labels": ignored_labels,
    "own metrics": own_metrics,
    "loader": loader,
    "one val batch": lambda: own_metrics(uncached(VAL, batch_size=16)),
    "distributed train": distributed_train,
    "distributed val": distributed_val,
}


class Read(Dataset):
    reads = 0

    def __len__(self):
        return 600

    def __getitem__(self, row):
        self.reads += 1
        return X[row % len(X)], Y[row % len(X)]


def caching(cache_gb):
    """How many samples this rank decoded, and how many it restricted."""
    counts, resample, data = [], pyramid.resample, Read()
    pyramid.resample = lambda x, *more: counts.append(len(x)) or resample(x, *more)
    method, tuning = cf.Progressive([2], shares=[1, 0]), cf.Tuning(cache_gb=cache_gb)
    fit(net(), data, method=method, epochs=3, batch_size=100, tuning=tuning)
    pyramid.resample = resample
    return data.reads, sum(counts)


class Stop(cf.CoarsefineError):
    pass


@contextmanager
def stop_after(is_due):
    """The run within must stop, just after the first checkpoint at which `is_due(controller)`."""
    write = Checkpointer.write

    def write_and_stop(checkpointer):
        write(checkpointer)
        if is_due(checkpointer._state.controller):
            raise Stop

    with patch.object(Checkpointer, "write", write_and_stop), pytest.raises(Stop):
        yield


def interrupted(folder, method):
    """Stops every rank in the midst of the second pair."""

    def is_due(controller):
        current = controller.position.current
        return current and current[0].grid == (16, 16) and current[-1].model and current[-1].steps

    with stop_after(is_due):
        result(net(), method=method, out=folder, checkpoint_seconds=0)


def adaptive(folder):
    """Every level agrees, so the coarser ones pay. The mean gradient is taken as the zero that it
    nearly is, since its estimate depends on which samples each rank draws."""
    x, model = waves(64, (128, 128)), nn.Conv2d(1, 1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    y = x + torch.randn(64, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    with patch.object(multilevel, "allocate", lambda m, *a: allocate(replace(m, signal=0), *a)):
        return result(model, (x, y), method="mge", steps=12, batch_size=12, lr=1e-4, out=folder)


def refusal(run):
    try:
        run()
    except cf.CoarsefineError as error:
        return str(error)


def diverges_when_dense(outputs, targets):
    if outputs.requires_grad and not distributed.world().is_leader:
        diverges_when_dense.calls += 1
    return F.cross_entropy(outputs, targets) * (np.nan if diverges_when_dense.calls > 6 else 1)


def fails_on_one_rank(error):
    """That rank catches the error and carries on, so the others are not told by its exit."""
    act = Mock(side_effect=error if distributed.world().rank == 1 else None)
    try:
        result(
            net(), augment=lambda x, y: (act() if len(x) > 2 else None, (x, y))[1], batch_size=12
        )
    except Exception as found:
        return str(found)


def everything(folder):
    rank = distributed.world().rank
    results = {name: run() for name, run in ALIKE.items()}
    results["overlap"] = overlap()
    results["caching"] = [caching(None), caching(0)]
    results["timed"] = result(
        flat(), method="mrmf", steps=None, seconds=1.0, out=None if rank else folder / "timed"
    )
    results["adaptive"] = adaptive(folder / "adaptive")
    results["finished"] = result(
        flat(seed=1), method="mrmf", steps=None, seconds=1.0, out=folder / "timed", resume=True
    )
    for name, method in FUSING.items():
        interrupted(folder / f"stopped {name}", method)
        options = {"method": method, "out": folder / f"begun {name}", "resume": True}
        results[f"resumed {name}"] = result(net(), **options)
    diverges_when_dense.calls = 0
    published = {"method": cf.MRMF(1, fusion="published", dense_share=0.5)}
    results["refusals"] = [
        refusal(lambda: result(net(), (X + rank, Y))),
        refusal(lambda: result(net(), metrics=None if rank else [F.cross_entropy])),
        refusal(lambda: result(net(), batch_size=1)),
        refusal(lambda: result(net(), out=folder / "timed")),
        refusal(lambda: result(net(), method=cf.MRMF(5))),
        refusal(lambda: result(net(), loss=diverges_when_dense, **published)),
    ]
    results["one fails"] = [
        fails_on_one_rank(KeyError("its disk")),
        refusal(lambda: result(net(), lr=-1 if rank else 1)),
    ]
    results["apart"] = result(net(), seed=rank, tuning=cf.Tuning(data_parallel=False))
    options = {"seconds": 0.1, "seeds": 1, "tries": [], "ladder": [2], "progress": False}
    comparison = cf.compare(net, DATA, VAL, device="cpu", out=folder / "comparison", **options)
    results["comparison"] = comparison.data
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    out = Path(sys.argv[1])
    torch.save(everything(out), out / f"{os.environ['RANK']}.pt")
