"""Tensor and data parallel groups of two ranks each, whose communicators are made by their first collective."""

import gpu
import torch
import torch.distributed as dist


def own_group(description, memberships):
    """Every rank declares every group, and belongs to one."""
    groups = [dist.new_group(list(ranks), group_desc=description) for ranks in memberships]
    return next(gpu.known(group) for group, ranks in zip(groups, memberships) if gpu.RANK in ranks)


gpu.init(eagerly=False)
pairs = [range(first, first + 2) for first in range(0, gpu.SIZE, 2)]
tensor_parallel = own_group("tensor_parallel", pairs)
data_parallel = own_group("data_parallel", [range(first, gpu.SIZE, 2) for first in range(2)])
# No step uses it, so it has no communicator until a test calls it.
evaluation = own_group("evaluation", pairs)
model = gpu.layers()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
row = torch.ones(1, gpu.WIDTH)
token = torch.zeros(4, device=gpu.DEVICE)


def step():
    with gpu.logged_step():
        optimizer.zero_grad()
        loss = model(gpu.batch(row)).mean()
        dist.all_reduce(token, group=tensor_parallel)
        loss.backward()
        if data_parallel.size() > 1:
            dist.all_reduce(model[0][0].weight.grad, group=data_parallel)
        optimizer.step()
    dist.all_reduce(token)
    gpu.read_back(loss)


gpu.run(globals())
