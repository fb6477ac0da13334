"""Each rank's part in a timed run on several. Its argument is the folder that `Runs` has filled."""

import pickle
import sys
from pathlib import Path

from benchmarks.internals import world
from benchmarks.scoreboard.runs import Runs

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    workload, setup, job = pickle.loads((folder / "job").read_bytes())
    result = Runs(job.arm, workload, setup).train(job)
    if world().is_leader:
        (folder / "result").write_bytes(pickle.dumps(result))
