"""FSDP2 over NCCL: each layer is gathered for forward and for backward, and its gradients are scattered."""

import gpu
import torch
from torch.distributed.fsdp import fully_shard

gpu.init()
model = gpu.layers()
for layer in model:
    fully_shard(layer)
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
row = torch.ones(1, gpu.WIDTH)


def step():
    with gpu.logged_step() as figures:
        batch = gpu.batch(row)
        optimizer.zero_grad()
        with gpu.timed(figures, "forward_ns"):
            output = model(batch)
        loss = output.mean()
        loss.backward()
        optimizer.step()
    gpu.read_back(loss)


gpu.run(globals())
