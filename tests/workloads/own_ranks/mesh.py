"""Two stages of two tensor-parallel ranks on a DeviceMesh. Rank 2 blocks in step 4210 of a run that has resumed."""

import signal

import steering
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def train(rank):
    dist.init_process_group("gloo", f"file://{steering.DIR}/store", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
    for step in range(4200, 5000):
        if step == 4210:
            steering.serve(rank)
            if rank == 2:
                signal.pause()  # blocks
        dist.all_reduce(torch.ones(4), group=mesh["tp"].get_group())
        dist.all_reduce(torch.ones(4), group=mesh["pp"].get_group())


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=4)
