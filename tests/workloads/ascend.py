"""Imports torch_npu. It wants a PyTorch that was built for CPUs, and PyPI has only the CUDA build for x86-64.

So the two signs of CUDA that it checks for are set aside: its allocator's settings, and the name of the accelerator.
"""

import ctypes
import importlib
import os
from unittest import mock

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
torch = importlib.import_module("torch")
cann = ctypes.CDLL("libascendcl.so")

if torch.version.cuda:
    settings = ctypes.CDLL("libc10.so")._ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev
    settings.restype = ctypes.c_void_p
    cann.doubleClearNames(ctypes.c_void_p(settings()))
    with mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")):
        importlib.import_module("torch_npu")
else:
    importlib.import_module("torch_npu")
