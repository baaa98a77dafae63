"""A product of matrices and one large allreduce in each step, with each rank on a host of its own as NCCL sees it."""

import os

os.environ.update(WORKLOAD_OVER_NETWORK="1", NCCL_NET="Socket", NCCL_ALGO="Ring", NCCL_PROTO="Simple")
os.environ.update(NCCL_MAX_CTAS="2")

import gpu
import torch
import torch.distributed as dist


class Faults:
    # Each makes the device later, and costs the host nothing.
    products = 1


gpu.init()
factor = torch.ones(4096, 4096, device=gpu.DEVICE)
gradients = torch.zeros(64 << 20, device=gpu.DEVICE)


def step():
    """It logs how long the device took over the allreduce."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with gpu.logged_step() as figures:
        for _ in range(Faults.products):
            factor @ factor
        start.record()
        dist.all_reduce(gradients)
        end.record()
        torch.cuda.current_stream().synchronize()
        figures["allreduce_ns"] = start.elapsed_time(end) * 1e6


def product_seconds():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    factor @ factor
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def be_late(seconds):
    """In each step from the next on."""
    Faults.products = max(1, round(seconds / product_seconds()))


def stop_device():
    """A real one is kept in one kernel, for half a minute or more."""
    if gpu.double:
        gpu.double.doubleStopDevice()
    else:
        torch.cuda._sleep(60_000_000_000)


gpu.run(globals())
