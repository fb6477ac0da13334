"""A run that another process can kill, and what has to hold afterwards.

COARSEFINE_KILLS=20 pytest tests/runs/test_kills.py gives each method that many kills.
"""

import multiprocessing
import warnings

import torch
from helpers import bright_or_dark, fit, flat

import coarsefine as cf

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["coarsefine.api.fit", "coarsefine.report.page", "torch._dynamo"])


def train(folder, method, started=None, steps=24, **options):
    """Most of its time goes to checkpoints, and its cache is on the disk."""
    torch.set_num_threads(1)
    tuning = cf.Tuning(cache_gb=0, cache_dir=str(folder.parent / "cache"))
    how = {"method": method, "steps": steps, "batch_size": 4, "evaluations": 2, "tuning": tuning}
    callbacks = [lambda event: started.set()] if started else []
    with warnings.catch_warnings(action="ignore", category=cf.CoarsefineWarning):
        options = {"out": folder, "resume": True, "checkpoint_seconds": 0, **options}
        fit(model := flat(), bright_or_dark(), callbacks=callbacks, **how, **options)
    return model


def start(folder, method, **options):
    """Returns once the run has begun or resumed."""
    started = CONTEXT.Event()
    process = CONTEXT.Process(target=train, args=(folder, method, started), kwargs=options)
    process.start()
    while process.is_alive() and not started.wait(0.05):
        pass
    return process
