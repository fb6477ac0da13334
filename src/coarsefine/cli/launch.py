"""`--workers`: the same command on several ranks of this machine, through torch's launcher."""

import logging
import os
import signal
import socket
import sys
import tempfile
import uuid
from contextlib import ExitStack

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from coarsefine.cli.options import RESUME_HINTS
from coarsefine.errors import CoarsefineError

LOOPBACK = "127.0.0.1"
SAVING_SECONDS = 600
"""How long ranks have to write a checkpoint after a signal."""


def launch(argv: list[str], workers: int, device: str | None) -> int:
    """Run the command and return its exit status. A rank reports a user's mistake itself."""
    advice = RESUME_HINTS.get(argv[0], "")
    gpus = torch.cuda.device_count() if device in (None, "cuda") else 0
    if 0 < gpus < workers or (device or "").startswith("cuda:"):
        raise CoarsefineError(
            f"Each of the {workers} workers needs a GPU of its own. Lower --workers, choose GPUs "
            "with CUDA_VISIBLE_DEVICES, or add --device cpu."
        )
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // workers))}
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            defaults["GLOO_SOCKET_IFNAME"] = name
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as logs, ExitStack() as undo:
        for name in defaults.keys() - os.environ.keys():
            os.environ[name] = defaults[name]
            undo.callback(os.environ.pop, name)
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=workers,
            logs_specs=DefaultLogsSpecs(logs),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint=f"{LOOPBACK}:0",
            rdzv_configs={"is_host": True},
            local_addr=LOOPBACK,
            max_restarts=0,
        )
        if hasattr(config, "shutdown_timeout"):
            config.shutdown_timeout = SAVING_SECONDS
        try:
            elastic_launch(config, sys.executable)("-m", "coarsefine", *argv)
        except SignalException as error:
            print(f"Stopped.{advice}", file=sys.stderr)
            return 128 + int(error.sigval)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode > 0:
                return int(failure.exitcode)
            print(
                f"error: Rank {rank} was ended by {signal.Signals(-failure.exitcode).name}, as "
                f"when memory runs out.{advice}",
                file=sys.stderr,
            )
            return 1
    return 0
