"""Plants the fault that the test has written to `fault.json`. A comment marks each line that a verdict must name.

A job calls `at` in each place of its step. The file reaches a loader's workers too, and needs no thread in the job.
"""

import collections
import functools
import gc
import json
import os
import subprocess
import time

import harness

PATH = f"{harness.DIR}/fault.json"

visits = collections.Counter()
# The file as it was last read, and the fault in it if that is for this rank.
version = None
fault = None
kept = []


def sleep(seconds):
    time.sleep(seconds)  # sleep


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(10_000))  # compute


def write_file(seconds):
    block = bytes(256 << 10)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        os.pwrite(synchronous_file(), block, 0)  # file


@functools.cache
def synchronous_file():
    return os.open(f"{harness.DIR}/cache-{os.getpid()}.bin", os.O_WRONLY | os.O_CREAT | os.O_DSYNC)


def read_pipe(seconds):
    child = slow_child()
    child.stdin.write(b"%f\n" % seconds)
    child.stdout.read(1)  # pipe


@functools.cache
def slow_child():
    answer_late = "while read seconds; do sleep $seconds; echo; done"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen(["/bin/sh", "-c", answer_late], env={"PATH": os.defpath}, **pipes)


def collect_garbage(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        gc.collect()  # gc


def shrink_collections():
    """One pass over all of a framework's objects outlasts a step, so collections get a small heap of their own."""
    kept.clear()
    gc.freeze()
    kept.extend([number] for number in range(20_000))


KINDS = {"sleep": sleep, "compute": compute, "file": write_file, "pipe": read_pipe, "gc": collect_garbage}


def read_fault():
    global version, fault
    status = os.stat(PATH)
    if (status.st_ino, status.st_mtime_ns) == version:
        return
    version = (status.st_ino, status.st_mtime_ns)
    with open(PATH) as file:
        fault = json.load(file)
    if fault and fault["rank"] != harness.rank:
        fault = None
    if fault and fault["kind"] == "gc":
        shrink_collections()


def at(place):
    global fault
    visits[place] += 1
    read_fault()
    if not fault or fault["place"] != place or visits[place] % fault["every"] != fault["offset"]:
        return
    start_ns = time.time_ns()
    KINDS[fault["kind"]](fault["seconds"])
    harness.log("delay", start_ns, time.time_ns())
    if fault["is_once"]:
        fault = None
