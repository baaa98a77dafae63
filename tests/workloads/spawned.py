"""ddp.py under torch.multiprocessing.spawn. The rank $STAYS_AWAY blocks before it meets the others."""

import os
import runpy
import signal

import torch.multiprocessing


def rank_main(rank, size):
    # The workload reads these from Python's copy, and the process itself is to have none.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    os.unsetenv("RANK")
    os.unsetenv("WORLD_SIZE")
    with open(f"{os.environ['WORKLOAD_DIR']}/pid{rank}", "w") as file:
        file.write(str(os.getpid()))
    if os.environ.get("STAYS_AWAY") == str(rank):
        signal.pause()  # stays away here
    runpy.run_path(os.path.join(os.path.dirname(__file__), "ddp.py"))


if __name__ == "__main__":
    size = int(os.environ["WORKLOAD_RANKS"])
    torch.multiprocessing.spawn(rank_main, (size,), nprocs=size)
