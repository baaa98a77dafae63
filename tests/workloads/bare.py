"""The real NCCL on the CUDA double, called through ctypes, so that any Python can run it."""

import ctypes
import os
import pathlib
import time

import planted
import script


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def check(status):
    assert status == 0, status


cuda = ctypes.CDLL(None)
nccl = ctypes.CDLL(os.environ["WORKLOAD_NCCL"])
cuda.doubleRedirectRuntime(ctypes.c_void_p(nccl._handle))
buffer, stream, comm = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
check(cuda.cudaSetDevice(script.RANK))
check(cuda.cudaMalloc(ctypes.byref(buffer), ctypes.c_size_t(4096)))
check(cuda.cudaStreamCreateWithFlags(ctypes.byref(stream), 0))

shared = pathlib.Path(script.DIR, "id")
unique_id = UniqueId()
if script.RANK == 0:
    check(nccl.ncclGetUniqueId(ctypes.byref(unique_id)))
    shared.with_suffix(".new").write_bytes(unique_id)
    shared.with_suffix(".new").rename(shared)
while not shared.exists():
    time.sleep(0.01)
unique_id = UniqueId.from_buffer_copy(shared.read_bytes())
check(nccl.ncclCommInitRank(ctypes.byref(comm), planted.SIZE, unique_id, script.RANK))


def step():
    float32, add = 7, 0
    time.sleep(0.02)
    cuda.doubleExpectWorld(script.RANK, (1 << planted.SIZE) - 1)
    check(nccl.ncclAllReduce(buffer, buffer, ctypes.c_size_t(16), float32, add, comm, stream))
    check(cuda.cudaStreamSynchronize(stream))


script.run(globals())
