"""Real PyTorch and real torch_npu on the CANN double."""

import ctypes
import os
import time

import ascend
import script
import torch
import torch.distributed as dist

cann = ascend.cann
tensors = {}
groups = {}
own_comm = ctypes.c_void_p()


def prepare(*devices):
    for device in devices:
        torch.npu.set_device(device)
        tensors[device] = torch.empty(4, 4, device=f"npu:{device}")
    step()
    drain()


def step():
    for device, x in tensors.items():
        with torch.npu.device(device):
            torch.relu(torch.mm(x, x) + x)


def paced():
    step()
    time.sleep(0.002)


def backward():
    weight = tensors[0].detach().requires_grad_()
    torch.relu(weight).backward(tensors[0])


def drain():
    for device in tensors:
        torch.npu.synchronize(device)


def export(folder="", fault=""):
    cann.doubleExport(folder.encode(), fault.encode())


def profiled(path):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step()
        drain()
    profiler.export_chrome_trace(path)


def communicate():
    dist.init_process_group("hccl", rank=0, world_size=1, init_method=f"file://{script.DIR}/store")
    with torch.profiler.record_function("reduce it"):
        dist.all_reduce(tensors[0], op=dist.ReduceOp.MAX)
    dist.broadcast(tensors[0], 0)
    drain()


def join():
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("hccl", rank=script.RANK, world_size=size, init_method=f"file://{script.DIR}/store")
    train()


def train(delay=0):
    time.sleep(delay)
    step()
    dist.all_reduce(tensors[0])
    drain()  # waits for the task queue


def split():
    """Two pipelines of two stages: ranks 0 and 2, and ranks 1 and 3."""
    both = [dist.new_group([first, first + 2], group_desc="pipeline") for first in range(2)]
    groups["pipeline"] = both[script.RANK % 2]
    pipeline()


def pipeline():
    transfer = dist.send if script.RANK < 2 else dist.recv
    transfer(tensors[0], script.RANK ^ 2, group=groups["pipeline"])
    dist.all_reduce(tensors[0], group=groups["pipeline"])
    train()


def update_graph():
    cann.aclmdlRICaptureTaskUpdateBegin(None, None)


def stay_away():
    time.sleep(3600)


def exchange():
    """Calls HCCL itself, as rank 1 of 2."""
    cann.HcclCommInitRootInfo(2, ctypes.create_string_buffer(b"meeting place", 4108), 1, ctypes.byref(own_comm))
    exchange_again()


def exchange_again():
    counts, none = ctypes.c_uint64 * 2, ctypes.c_void_p()
    cann.HcclAlltoAllV(none, counts(3, 4), none, 11, none, counts(5, 6), none, 11, own_comm, ctypes.c_void_p(77))


script.run(globals())
