"""A rank's link to the test: it says which rank it is, and logs when each of its steps ended."""

import collections
import json
import os
import socket
import time

import torch

DIR = os.environ["WORKLOAD_DIR"]
BACKEND = os.environ["WORKLOAD_BACKEND"]
SIZE = int(os.environ["WORKLOAD_RANKS"])
IS_ON_GPU = BACKEND == "nccl"

# Known from `join` on. Some frameworks give a process its rank long after it has started.
rank = None
# The device's last event that was logged, with its Unix time, and the events after it.
last_event = None
last_event_ns = 0
pending_events = collections.deque()


def join(own_rank):
    """Call it once the rank has its device, and before it forks a loader's worker."""
    global rank, last_event, last_event_ns
    rank = own_rank
    open(f"{DIR}/rank{rank}.jsonl", "w").close()
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"{DIR}/control")
        control.sendall(b"%d\n" % rank)
        for line in control.makefile("rb"):
            if line.strip() == b"ack":
                break
        control.sendall(b"{}\n")
    if IS_ON_GPU:
        torch.cuda.synchronize()
        last_event = record_event()
        last_event_ns = time.time_ns()


def log(name, start_ns, end_ns):
    record = {"name": name, "tid": os.getpid(), "start_ns": start_ns, "end_ns": end_ns, "group": "", "args": {}}
    with open(f"{DIR}/rank{rank}.jsonl", "a") as file:
        file.write(json.dumps(record) + "\n")


def record_event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def log_step(end_ns):
    log("step", end_ns, end_ns)


def end_step():
    """On a GPU a step ends when the device gets here. The host does not wait for that, and logs it in a later step."""
    global last_event, last_event_ns
    if not IS_ON_GPU:
        log_step(time.time_ns())
        return
    pending_events.append(record_event())
    while pending_events and pending_events[0].query():
        event = pending_events.popleft()
        last_event_ns += round(last_event.elapsed_time(event) * 1e6)
        last_event = event
        log_step(last_event_ns)
