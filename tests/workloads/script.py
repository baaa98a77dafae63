"""The Python side of script.h: each line from the test is a statement, run among the workload's own names."""

import ctypes
import json
import os
import select
import signal
import socket
import time

DIR = os.environ["WORKLOAD_DIR"]
RANK = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
LOG = f"{DIR}/rank{RANK}.jsonl"
control = socket.socket(socket.AF_UNIX)
timing = {}


def end_with_parent(_worker=None):
    """torchrun gives each rank a session of its own, where no signal to the job's process group reaches it."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def repeat(body, times=None):
    """Runs `body` that many times, or else until the next line arrives."""
    wall, cpu, done = time.monotonic_ns(), time.thread_time_ns(), 0
    while done != times and (times is not None or not select.select([control], [], [], 0)[0]):
        body()
        done += 1
    timing.update(iterations=done, wall_ns=time.monotonic_ns() - wall, cpu_ns=time.thread_time_ns() - cpu)


def run(names, before_ack=lambda: None):
    open(LOG, "w").close()
    control.connect(f"{DIR}/control")
    control.sendall(b"%d\n" % RANK)
    for line in control.makefile("rb", buffering=0):
        if line.strip() == b"ack":
            before_ack()
            control.sendall(json.dumps(timing).encode() + b"\n")
        else:
            exec(line, {**names, "repeat": repeat})
    os._exit(0)
