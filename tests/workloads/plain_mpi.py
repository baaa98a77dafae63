"""mpi4py on an Open MPI that maps UCC and does not use it."""

import time

import numpy
import script
from mpi4py import MPI

values = numpy.ones(1024)
# A heap like a real program's, whose objects point at their neighbours.
records = [{"index": index, "pair": (index, [index])} for index in range(200_000)]


def step():
    time.sleep(0.02 if script.RANK == 1 else 0.001)
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values, MPI.MAX)


script.run(globals())
