"""Ways to make a rank slow, for any Python workload. A comment marks each line that a verdict must name."""

import gc
import itertools
import os
import random
import socket
import threading
import time

import script

SECONDS = 0.08
SIZE = int(os.environ["WORLD_SIZE"])
steps = itertools.count()
kept = []


def in_each(step, fault, rank=None):
    """A step that begins with the fault: on this rank alone, or else on a different one each time."""
    # Every rank draws the same lots.
    lots = random.Random(1)

    def faulty_step():
        if script.RANK == (lots.randrange(SIZE) if rank is None else rank):
            fault()
        step()

    return faulty_step


def once(fault, number):
    def in_that_step():
        if next(steps) == number:
            fault()

    return in_that_step


def work():
    """The same on every rank, and so never the cause."""
    return sum(range(600_000))


def log_metrics():
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        sum(number * number for number in range(10_000))  # is slow


def checkpoint():
    time.sleep(4)  # stalls


def make_garbage():
    """Enough objects for a collection to take a while. Call it once."""
    kept.extend([number] for number in range(2_000_000))
    gc.collect()


def collect():
    gc.collect()  # collects


def save():
    block = bytes(4 << 20)
    end = time.monotonic() + SECONDS
    with open(f"{script.DIR}/shard.bin", "wb", buffering=0) as file:
        while time.monotonic() < end:
            os.pwrite(file.fileno(), block, 0)  # writes


def start_server():
    """Returns a call that asks a slow server on port 29611."""
    server = socket.create_server(("127.0.0.1", 29611))
    client = socket.create_connection(server.getsockname())

    def serve(connection):
        while connection.recv(1):
            time.sleep(SECONDS)
            connection.send(b"!")

    def ask():
        client.send(b"?")
        client.recv(1)  # asks

    threading.Thread(target=serve, args=[server.accept()[0]], daemon=True).start()
    return ask


def start_holder():
    """Returns a call that needs a lock which another thread then holds."""
    lock = threading.Lock()
    asked = threading.Semaphore(0)
    taken = threading.Semaphore(0)

    def hold():
        while asked.acquire():
            with lock:
                taken.release()
                time.sleep(SECONDS)  # holds

    def need():
        asked.release()
        taken.acquire()
        with lock:  # needs
            pass

    threading.Thread(target=hold, daemon=True).start()
    return need


def deadlock():
    first, second = threading.Lock(), threading.Lock()
    both_hold_one = threading.Barrier(2)

    def flush():
        with second:
            both_hold_one.wait()
            first.acquire()  # deadlocks second

    threading.Thread(target=flush, daemon=True).start()
    with first:
        both_hold_one.wait()
        second.acquire()  # deadlocks first
