"""A pipeline with a stage on each rank, on the 1F1B schedule, with both plain and batched sends and receives."""

import collections
import time

import gpu
import torch
import torch.distributed as dist

MICROBATCHES = 4
PREVIOUS = gpu.RANK - 1 if gpu.RANK > 0 else None
NEXT = gpu.RANK + 1 if gpu.RANK < gpu.SIZE - 1 else None


class Faults:
    seconds_a_pass = 0


gpu.init()
stage = gpu.layers(4)
optimizer = torch.optim.SGD(stage.parameters(), lr=1e-9)
norm = torch.zeros(1, device=gpu.DEVICE)
# The input and the output of each microbatch that awaits its gradient.
in_flight = collections.deque()


def activations():
    return torch.ones(gpu.Settings.rows // MICROBATCHES, gpu.WIDTH, device=gpu.DEVICE)


def receive(peer):
    tensor = activations()
    if peer is not None:
        dist.recv(tensor, peer)
    return tensor


def send(tensor, peer):
    if peer is not None:
        dist.send(tensor, peer)


def exchange(tensor, peer):
    """Both neighbours send first, which works only as a batch."""
    answer = torch.ones_like(tensor)
    if peer is not None:
        batch = [dist.P2POp(dist.isend, tensor, peer), dist.P2POp(dist.irecv, answer, peer)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    return answer


def forward(inputs):
    time.sleep(Faults.seconds_a_pass)
    outputs = stage(inputs.requires_grad_())
    in_flight.append((inputs, outputs))
    return outputs.detach()


def backward(gradient):
    inputs, outputs = in_flight.popleft()
    outputs.backward(gradient)
    return inputs.grad


def step():
    ahead = gpu.SIZE - 1 - gpu.RANK
    with gpu.logged_step():
        optimizer.zero_grad()
        for _ in range(ahead):
            send(forward(receive(PREVIOUS)), NEXT)
        inputs = receive(PREVIOUS)
        for left in reversed(range(MICROBATCHES - ahead)):
            gradient = backward(exchange(forward(inputs), NEXT))
            if left:
                inputs = exchange(gradient, PREVIOUS)
            else:
                send(gradient, PREVIOUS)
        for _ in range(ahead):
            send(backward(receive(NEXT)), PREVIOUS)
        dist.all_reduce(norm)
        optimizer.step()
    gpu.read_back(norm)


gpu.run(globals())
