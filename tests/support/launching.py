"""Starting real ranks over loopback."""

import os
import signal
import subprocess
import sys
import time

import psutil

COMMAND = [sys.executable, "-m", "coarsefine"]

# torchrun, with ranks that fork from one process, so that the slow imports happen once.
LAUNCHER = """
import multiprocessing, torch.distributed.run
multiprocessing.set_forkserver_preload(["coarsefine.api.fit", "torch._dynamo"])
torch.distributed.run.main()
"""


def torchrun(count, script, *arguments):
    place = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    ranks = f"--nproc-per-node={count}", "--start-method=forkserver", "--run-path"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", LAUNCHER, *place, *ranks, script, *arguments],
        cwd=script.parent,
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-6000:]


def killed(arguments, is_due, out):
    """What a command on two workers says when the second is killed."""
    command = *COMMAND, *arguments, "--checkpoint-seconds", "0", "--workers", "2"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            while not ((out / "events.jsonl").exists() and is_due()):
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.02)
            workers = psutil.Process(job.pid).children()
            [victim] = [worker for worker in workers if worker.environ().get("RANK") == "1"]
            victim.send_signal(signal.SIGKILL)
            said = job.communicate(timeout=60)[1]
        finally:
            job.terminate()
    assert job.returncode and "Traceback" not in said
    assert not any(worker.is_running() for worker in workers)
    return said
