"""A job's own dumps of its Flight Recorder."""

import os
import threading

import script
import torch


def take(backend, suffix="", **options):
    """`backend` is as its `name()` gives it. Those that a hook records share one function, and are chosen by name."""
    c10d = torch._C._distributed_c10d
    if backend == "nccl":
        return getattr(c10d, "_dump_nccl_trace" + suffix)(**options)
    if backend != "gloo":
        options["backend"] = backend
    return getattr(c10d, "_dump_fr_trace" + suffix)(**options)


def write(backend):
    """Writes `dumps/trace_rank_N`, which is a pickle, and `json-dumps/rankN.json`."""
    forms = {"": f"dumps/trace_rank_{script.RANK}", "_json": f"json-dumps/rank{script.RANK}.json"}
    for suffix, name in forms.items():
        contents = take(backend, suffix)
        path = os.path.join(script.DIR, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(contents)


def serve(backend):
    """Dumps when a pipe is written to, as PyTorch itself does for its first NCCL backend alone."""
    pipe = f"{script.DIR}/dump-now{script.RANK}.pipe"
    os.mkfifo(pipe)

    def wait():
        with open(pipe) as requests:
            requests.read()
        write(backend)

    threading.Thread(target=wait, daemon=True).start()
