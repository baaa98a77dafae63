"""Real DistributedDataParallel over gloo."""

import itertools
import os
import time

import script
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

if "TORCHELASTIC_RUN_ID" in os.environ:
    script.end_with_parent()
torch.set_num_threads(1)
dist.init_process_group(
    "gloo", init_method=f"file://{script.DIR}/store?rank={script.RANK}&world_size={os.environ['WORLD_SIZE']}"
)
WIDTH = int(os.environ.get("WIDTH", 16))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.ones(WIDTH, WIDTH)
numbers = itertools.count(1)


class Samples(torch.utils.data.Dataset):
    def __init__(self, fifo):
        self.fifo = fifo

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.fifo and index == 3:
            open(self.fifo).close()  # blocks here
        return batch[0]


def step(data=batch, name="my_step", delay=0):
    with record_function(name):
        time.sleep(delay)
        optimizer.zero_grad()
        model(data).sum().backward()
        optimizer.step()


def epoch(fifo=None):
    for data in torch.utils.data.DataLoader(Samples(fifo), num_workers=1):
        step(data)


def collectives():
    size = dist.get_world_size()
    dist.broadcast(torch.ones(5, dtype=torch.int64), 1)
    dist.all_gather_into_tensor(torch.ones(3 * size), torch.ones(3))
    dist.barrier()
    (dist.recv if script.RANK else dist.send)(torch.ones(7), 1 - script.RANK)


def varied(times):
    """Collectives of many shapes and types, on the world and on a group of its own. Run it on two ranks."""
    pair = dist.new_group([0, 1], backend="gloo", group_desc="a description too long to be kept inline")
    for index in range(times):
        dist.all_reduce(torch.ones(index + 1, 2, dtype=torch.float64))
        dist.broadcast(torch.ones([1] * (index % 12), dtype=torch.int32), 0, group=pair)
        dist.all_gather([torch.ones(3), torch.ones(3)], torch.ones(3), group=pair)
        dist.barrier()


def numbered():
    """A collective whose tensor says which one it is, in more dimensions than an entry keeps inline."""
    number = next(numbers)
    dist.all_reduce(torch.ones([number % 7 + 1] + [1] * (number % 13)))


def evaluate():
    while True:
        with torch.no_grad():
            scores = model.module(batch)
        scores.argmax(1).tolist()


def rejoin():
    """Meets the other ranks anew, as at the start of a job."""
    dist.destroy_process_group()
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:29511", rank=script.RANK, world_size=size)


def profiled(path, body):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        body()
    profiler.export_chrome_trace(f"{script.DIR}/{path}{script.RANK}.json")


def write_share_of_gaps(seconds):
    """How much of its time a thread that only reads the clock is kept from doing so."""
    start = last = time.monotonic_ns()
    gaps = 0
    while last - start < seconds * 1e9:
        now = time.monotonic_ns()
        if now - last > 2000:
            gaps += now - last
        last = now
    with open(f"{script.DIR}/gaps", "w") as file:
        file.write(str(gaps / (last - start)))


def failing():
    try:
        torch.mm(batch, torch.ones(3, 3))
    except RuntimeError:
        torch.relu(batch)


script.run(globals())
