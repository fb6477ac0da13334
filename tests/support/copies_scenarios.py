"""Four ranks as two copies of a pipeline of two stages. Under torchrun it saves each result."""

import os
import sys
from functools import partial
from pathlib import Path

import layer_scenarios
import torch
from scenarios import refusal

import coarsefine as cf

result = partial(layer_scenarios.result, is_divisible=True, steps=14)
ALIKE = {
    "streaming": {},
    "uneven": {"batch_size": 5, "class_weights": [1, 3], "clip": 0.1},
    "progressive": {"method": {"progressive": cf.Progressive([2])}, "average": True},
    "stored": {"coupling": "augmented-lagrangian"},
}


def everything(folder):
    def fail_in_the_second_copy(inputs, targets):
        if os.environ["RANK"] == "2" and len(inputs) == 3 and next(calls) == 4:
            raise cf.CoarsefineError("its disk")
        return inputs, targets

    calls = iter(range(99))
    results = {"failed": refusal(lambda: result(2, augment=fail_in_the_second_copy))}
    results |= {name: result(2, **options) for name, options in ALIKE.items()}
    results["resumed"] = result(2, out=folder / "begun", resume=True)
    results["diverged"] = refusal(lambda: result(2, loss=layer_scenarios.diverging(), steps=40))
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.save(everything(out := Path(sys.argv[1])), out / f"{os.environ['RANK']}.pt")
