"""Lets the test steer a rank whose framework has its main thread, and that has no rank among its variables."""

import os
import threading
import time
from unittest import mock

BACKEND = os.environ["WORKLOAD_BACKEND"]
SIZE = int(os.environ["WORKLOAD_RANKS"])
DIR = os.environ["WORKLOAD_DIR"]


class Fault:
    """What the test may set."""

    seconds = 0
    fifo = None
    place = "step"


def serve(number):
    with mock.patch("os.environ", {**os.environ, "RANK": str(number)}):
        import script
    threading.Thread(target=script.run, args=[{"Fault": Fault}], daemon=True).start()


def fault(place="step"):
    if place != Fault.place:
        return
    if Fault.fifo:
        open(Fault.fifo).close()  # blocks
    time.sleep(Fault.seconds)  # is slow
