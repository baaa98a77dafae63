"""FSDP2 under torchrun, with sharded checkpoints."""

import contextlib

import harness
import loop
import recipe
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.fsdp import fully_shard

device = loop.init()
mesh = dist.init_device_mesh(device.type, (harness.SIZE,))
# A checkpoint's plans are Python objects, which travel between the hosts.
hosts = dist.new_group(backend="gloo")
model = recipe.Model().to(device)
for module in (model.lower, model.upper, model):
    fully_shard(module, mesh=mesh)


@contextlib.contextmanager
def no_sync():
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def save(model, _optimizer):
    checkpoint.save(model.state_dict(), checkpoint_id=recipe.OUTPUT, process_group=hosts)


loop.train(model, device, no_sync=no_sync, save=save, workers=0)
