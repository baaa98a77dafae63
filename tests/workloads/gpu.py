"""What the GPU workloads share. They run under torchrun, on a real GPU or on the CUDA double.

Each logs its own truth: its collectives as PyTorch's Flight Recorder has them, and its steps as it timed them.
"""

import collections
import contextlib
import ctypes
import glob
import json
import os
import pickle
import re
import threading
import time

import dumps
import script
import torch
import torch.distributed as dist

RANK = script.RANK
SIZE = int(os.environ["WORLD_SIZE"])
WIDTH = 1024
LAYERS = 8

process = ctypes.CDLL(None)
# The double's controls, as `tests/doubles/cuda/cuda.h` lists them.
double = process if hasattr(process, "doubleWaitedNanos") else None
if double:
    double.doubleWaitedNanos.restype = ctypes.c_int64

script.end_with_parent()
torch.set_num_threads(1)
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
torch.cuda.set_device(DEVICE)
if torch.cuda.device_count() < SIZE or os.environ.get("WORKLOAD_OVER_NETWORK"):
    # NCCL then takes the ranks to be on different hosts. Without that, it refuses two on one GPU.
    os.environ["NCCL_HOSTID"] = f"rank{RANK}"
# A test can ask for the dump that a timeout would give.
os.environ["TORCH_NCCL_DEBUG_INFO_PIPE_FILE"] = f"{script.DIR}/dump-now"
os.environ["TORCH_FR_DUMP_TEMP_FILE"] = f"{script.DIR}/dumps/trace_rank_"
os.makedirs(f"{script.DIR}/dumps", exist_ok=True)


class Settings:
    """What a test may change between steps."""

    # Rows in a batch. They set the device's time, which for a DDP step is 85 ms on an A100.
    rows = 32768
    # How the host reads the loss after each step: "item", "cpu", or None to never wait for the device.
    read = "item"


def layers(count=LAYERS):
    pairs = [torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, device=DEVICE), torch.nn.ReLU()) for _ in range(count)]
    return torch.nn.Sequential(*pairs)


def batch(row):
    """The host hands over one row, so that a step costs it little."""
    return row.to(DEVICE, non_blocking=True).expand(Settings.rows, WIDTH).contiguous()


def read_back(loss):
    if Settings.read == "item":
        loss.item()  # waits in item
    elif Settings.read == "cpu":
        loss.detach().cpu()  # waits in cpu


def stay_away():
    time.sleep(3600)  # stays away


class Log:
    # What each step is logged with.
    figures = {}
    groups = {}
    next_record = 0
    counts = collections.Counter()


def waited_ns():
    return double.doubleWaitedNanos() if double else 0


@contextlib.contextmanager
def logged_step():
    """Ends where the optimizer does. The body may add figures to what it is given."""
    start = time.time_ns()
    figures = dict(Log.figures)
    yield figures
    figures["waited_ns"] = waited_ns()
    log([record("step", os.getpid(), start, "", figures)])


@contextlib.contextmanager
def timed(figures, key):
    start = time.time_ns()
    yield
    figures[key] = time.time_ns() - start


def record(name, tid, start, group, args):
    return {"name": name, "tid": tid, "start_ns": start, "end_ns": time.time_ns(), "group": group, "args": args}


def log(records):
    with open(script.LOG, "a") as file:
        file.writelines(json.dumps(it) + "\n" for it in records)


def known(group):
    Log.groups[group.group_name] = group
    return group


def init(eagerly=True):
    dist.init_process_group(os.environ.get("WORKLOAD_BACKEND", "nccl"), device_id=DEVICE if eagerly else None)
    known(dist.group.WORLD)
    if backend() != "nccl":
        dumps.serve(backend())


def backend():
    """The name of the class that `nccl` stands for in this release."""
    return dist.group.WORLD._get_backend(DEVICE).name()


# By the recorder's name: NCCL's function, and the name in a trace.
OPERATIONS = {
    "all_reduce": ("ncclAllReduce", "allreduce"),
    "all_reduce_barrier": ("ncclAllReduce", "allreduce"),
    "barrier": ("ncclAllReduce", "allreduce"),
    "broadcast": ("ncclBroadcast", "broadcast"),
    "all_gather": ("ncclAllGather", "allgather"),
    "_all_gather_base": ("ncclAllGather", "allgather"),
    "_reduce_scatter_base": ("ncclReduceScatter", "reduce_scatter"),
    "send": ("ncclSend", "send"),
    "recv": ("ncclRecv", "recv"),
}


def thread_of(entry):
    if int(entry["thread_id"]) == threading.main_thread().ident:
        return os.getpid()
    for path in glob.glob("/proc/self/task/*/comm"):
        with open(path) as name:
            if name.read().strip() == entry["thread_name"]:
                return int(path.split("/")[-2])


def collective(entry):
    operation, *peers = re.split(" |->|<-", entry["profiling_name"].partition(":")[2])
    function, kind = OPERATIONS[operation]
    name, description = entry["process_group"]
    args = {
        "Collective name": kind,
        "Rank": Log.groups[name].rank(),
        "Group size": Log.groups[name].size(),
        "Process Group Name": name,
        "Process Group Description": description,
    }
    # A hook records a barrier with no tensors.
    for dtype in (entry["input_dtypes"] + entry["output_dtypes"])[:1]:
        args["dtype"] = dtype
    if kind != "recv" and entry["input_sizes"]:
        args["In msg nelems"] = torch.Size(entry["input_sizes"][0]).numel()
    if kind != "send" and entry["output_sizes"]:
        args["Out msg nelems"] = torch.Size(entry["output_sizes"][0]).numel()
    if peers:
        args["Dst Rank" if kind == "send" else "Src Rank"] = int(peers[1])
    else:
        args["Seq"] = Log.counts[name, kind]
        Log.counts[name, kind] += 1
    return record(function, thread_of(entry), entry["time_created_ns"], name, args)


def log_collectives():
    dump = pickle.loads(dumps.take(backend(), includeStackTraces=False))
    entries = [entry for entry in dump.get("entries", []) if entry["record_id"] >= Log.next_record]
    Log.next_record += len(entries)
    log(collective(entry) for entry in entries if entry["profiling_name"] != "nccl:coalesced")


def warm_up(step):
    """DDP waits for its device in each of its first ten steps. The shortest step is what the device needs for one."""
    times = []
    for _ in range(12):
        start = time.time_ns()
        step()
        torch.cuda.synchronize()
        times.append(time.time_ns() - start)
        Log.figures["device_ns"] = min(times)


def run(names):
    script.run({**globals(), **names}, before_ack=log_collectives)
