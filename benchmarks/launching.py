"""Starts a module on several ranks of this machine, which talk over loopback."""

import os
import subprocess
import sys


def start_ranks(count: int, module: str, *words: str) -> subprocess.CompletedProcess:
    """Run it to its end, with one thread on each rank."""
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    torchrun = sys.executable, "-m", "torch.distributed.run", *place, f"--nproc-per-node={count}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    return subprocess.run((*torchrun, "-m", "--", module, *words), env=environment)
