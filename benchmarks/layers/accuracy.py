"""Accuracy at equal epochs: each coupling, serial training and two controls. Prints JSON.

torchrun --nproc-per-node 2 benchmarks/layers/accuracy.py CIFAR "{model: cifar-resnet}" EPOCHS CUT

Further options, such as "{serial: 0.5}", are for the stored couplings. Only they and the controls
then run.
"""

import sys
from functools import partial

import torch
import yaml
from bench import publish, side_by_side, spread, train, workload

import coarsefine as cf
from coarsefine.config.budget import Budget
from coarsefine.data.batch import Batch
from coarsefine.methods.layer_parallel import COUPLINGS, STORED_SERIAL
from coarsefine.surgery.cuts import Chain

data, options, epochs, cut, *further = sys.argv[1:]
stored = yaml.safe_load(further[0]) if further else {}
couplings = COUPLINGS[bool(stored) :]
work, budget, seeds = workload(data, options), Budget("epochs", float(epochs)), range(3)


def result(arm: str, seed: int, summary: dict) -> dict:
    found = {"arm": arm, "seed": seed, "accuracy": summary["metrics"]["accuracy"]}
    found |= {"seconds": summary["seconds"]}
    print(found, file=sys.stderr)
    return found


def alone(arm: str, seed: int) -> dict:
    model = work.model(seed)
    if arm == "frozen first stage":
        chain = Chain(model, Batch.of_inputs(torch.tensor(work.data.train[0][:2]).float()))
        chain.pieces([chain.find(cut)])[0].requires_grad_(False)
    share = stored.get("serial", STORED_SERIAL) if arm == "the hybrid's serial epochs alone" else 1
    own = Budget("epochs", share * budget.amount)
    return result(arm, seed, train(work, cf.Plain(), own, seed, threads=1, model=model))


arms = "serial", "frozen first stage", "the hybrid's serial epochs alone"
arms = arms[bool(stored) :]
runs = side_by_side([partial(alone, arm, seed) for arm in arms for seed in seeds])
runs += [
    result(name, seed, train(work, cf.LayerParallel(name, cuts=[cut], **stored), budget, seed))
    for name in couplings
    for seed in seeds
]
table = {
    arm: {key: spread([r[key] for r in runs if r["arm"] == arm]) for key in ("accuracy", "seconds")}
    for arm in (*arms, *couplings)
}
publish(
    {"options": options, "epochs": budget.amount, "cut": cut, **stored, "arms": table, "runs": runs}
)
