"""DistributedDataParallel over NCCL, fed by a DataLoader with forked workers."""

import multiprocessing
import os
import time

import gpu
import script
import torch
import torch.distributed as dist

WORKERS = 2
SHARD = f"{script.DIR}/shard-{gpu.RANK}"


class Faults:
    # The workers see these two.
    seconds_a_batch = multiprocessing.Value("d", 0.0)
    is_shard_stuck = multiprocessing.Value("b", False)
    seconds_before_backward = 0
    # So many more kernels are launched in backward, and none of them from Python.
    launches_in_backward = 0
    skips_metrics = False


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        time.sleep(Faults.seconds_a_batch.value * WORKERS)  # loads slowly
        if Faults.is_shard_stuck.value and torch.utils.data.get_worker_info().id == 1:
            Faults.is_shard_stuck.value = False
            open(SHARD).close()  # blocks here
        return torch.ones(gpu.WIDTH)


gpu.init()
os.mkfifo(SHARD)
model = torch.nn.parallel.DistributedDataParallel(gpu.layers(), device_ids=[gpu.DEVICE])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
metrics = torch.zeros(4, device=gpu.DEVICE)
spare = torch.ones(1, device=gpu.DEVICE, requires_grad=True)
# As in most jobs, the workers are forked after the communicator is made.
rows = iter(torch.utils.data.DataLoader(Samples(), num_workers=WORKERS, worker_init_fn=script.end_with_parent))


def step():
    with gpu.logged_step() as figures:
        batch = gpu.batch(next(rows))
        optimizer.zero_grad()
        with gpu.timed(figures, "forward_ns"):
            output = model(batch)
        loss = output.mean()
        if Faults.launches_in_backward:
            loss = loss + torch.cat([spare] * Faults.launches_in_backward).sum()
        time.sleep(Faults.seconds_before_backward)
        loss.backward()  # waits in backward
        optimizer.step()
    if not Faults.skips_metrics:
        dist.all_reduce(metrics)
    gpu.read_back(loss)


def evaluate():
    while True:
        with torch.no_grad():
            scores = model.module(gpu.batch(torch.ones(1, gpu.WIDTH)))
        scores.mean().item()


gpu.run(globals())
