"""Real PyTorch and real torch_npu on the CANN double."""

import ctypes
import os
import time

import script
import torch
import torch.distributed as dist
import torch_npu  # noqa: F401

cann = ctypes.CDLL("libascendcl.so")
tensors = {}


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


def train():
    step()
    dist.all_reduce(tensors[0])
    drain()  # waits for the task queue


def update_graph():
    cann.aclmdlRICaptureTaskUpdateBegin(None, None)


def stay_away():
    time.sleep(3600)


def exchange():
    """Calls HCCL itself, as rank 1 of 2."""
    comm, counts, none = ctypes.c_void_p(), ctypes.c_uint64 * 2, ctypes.c_void_p()
    cann.HcclCommInitRootInfo(2, ctypes.create_string_buffer(b"meeting place", 4108), 1, ctypes.byref(comm))
    cann.HcclAlltoAllV(none, counts(3, 4), none, 11, none, counts(5, 6), none, 11, comm, ctypes.c_void_p(77))


script.run(globals())
