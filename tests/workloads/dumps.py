"""A job's own dumps of its Flight Recorder."""

import os
import threading

import script
import torch

FUNCTIONS = {"nccl": "_dump_nccl_trace", "gloo": "_dump_fr_trace"}


def write(backend):
    """Writes `dumps/trace_rank_N`, which is a pickle, and `json-dumps/rankN.json`."""
    forms = {"": f"dumps/trace_rank_{script.RANK}", "_json": f"json-dumps/rank{script.RANK}.json"}
    for suffix, name in forms.items():
        contents = getattr(torch._C._distributed_c10d, FUNCTIONS[backend] + suffix)()
        path = os.path.join(script.DIR, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(contents)


def serve_gloo():
    """Dumps when a pipe is written to, as PyTorch itself does for NCCL alone."""
    pipe = f"{script.DIR}/dump-now{script.RANK}.pipe"
    os.mkfifo(pipe)

    def serve():
        with open(pipe) as requests:
            requests.read()
        write("gloo")

    threading.Thread(target=serve, daemon=True).start()
