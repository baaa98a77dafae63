"""Workers that write their titles over their variables, as a server's do, and then set one more."""

import os
import time

import setproctitle
import steering
import torch
import torch.distributed as dist


def work(rank):
    setproctitle.setproctitle(f"SERVER::Worker_TP{rank}")
    os.environ["LATE_TOKEN"] = "late-" + os.environ["EARLY_TOKEN"]
    dist.init_process_group("gloo", f"file://{steering.DIR}/store", rank=rank, world_size=steering.SIZE)
    steering.serve(rank)
    while True:
        time.sleep(0.02)
        steering.fault()
        dist.all_reduce(torch.ones(4))


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=steering.SIZE)
