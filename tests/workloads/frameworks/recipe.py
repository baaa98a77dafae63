"""What the jobs have in common: their schedule, their data and their model."""

import os
import random
import time

import harness
import plant
import torch

# The test gives the schedule, as it needs it to size a fault.
ACCUMULATION = int(os.environ["WORKLOAD_ACCUMULATION"])
STEPS_A_LOG = int(os.environ["WORKLOAD_STEPS_A_LOG"])
STEPS_AN_EPOCH = int(os.environ["WORKLOAD_STEPS_AN_EPOCH"])
EPOCHS = 100_000
# The job's own /dev/shm, so that no disk sets its pace.
OUTPUT = "/dev/shm/output"

# A batch is one sequence, whose length is drawn anew in every epoch.
LENGTHS = (56, 72)
WIDTH = 128
# On the double, each token stands for this many rows. That gives the device about 35 ms of work for a batch.
ROWS_A_TOKEN = 28_000
# On CPUs, a forward pass waits this long for each token, and a backward pass twice as long. The ranks then keep the
# pace of a machine with a core for each, where real work would have them wait for each other's cores.
SECONDS_A_TOKEN = 0.000_16

torch.set_num_threads(1)
os.makedirs(OUTPUT, exist_ok=True)


class Sequences(torch.utils.data.Dataset):
    def __init__(self, count, is_for_training):
        self.count = count
        self.is_for_training = is_for_training

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.is_for_training:
            plant.at("loader")
        return {"tokens": torch.rand(random.randint(*LENGTHS), WIDTH)}


def training_set(replicas=harness.SIZE):
    return Sequences(STEPS_AN_EPOCH * ACCUMULATION * replicas, is_for_training=True)


def evaluation_set(replicas=harness.SIZE):
    return Sequences(2 * replicas, is_for_training=False)


def loader(dataset, workers=0, is_sharded=True):
    sampler = torch.utils.data.DistributedSampler(dataset) if is_sharded else None
    return torch.utils.data.DataLoader(dataset, sampler=sampler, num_workers=workers, persistent_workers=workers > 0)


class Midpoint(torch.autograd.Function):
    """The job's own code in the middle of both passes."""

    @staticmethod
    def forward(context, hidden, is_training):
        if is_training:
            plant.at("forward")
        if not hidden.is_cuda:
            time.sleep(SECONDS_A_TOKEN * len(hidden))
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context, gradient):
        plant.at("backward")
        if not gradient.is_cuda:
            time.sleep(2 * SECONDS_A_TOKEN * len(gradient))
        return gradient, None


def block():
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, WIDTH))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lower = block()
        self.upper = block()

    def midpoint(self, hidden):
        return Midpoint.apply(hidden, self.training)

    def forward(self, tokens):
        if tokens.is_cuda:
            tokens = tokens.expand(ROWS_A_TOKEN, -1, -1).contiguous()
        hidden = self.lower(tokens.flatten(0, 1))
        hidden = self.upper(self.midpoint(hidden))
        return {"loss": hidden.mean()}


def optimizer(parameters):
    adam = torch.optim.AdamW(parameters, lr=1e-6)
    adam.register_step_pre_hook(lambda *_: plant.at("optimizer"))
    return adam


def log_loss(step, loss):
    plant.at("logging")
    if harness.rank == 0:
        with open(f"{OUTPUT}/losses.txt", "a") as file:
            print(step, float(loss), file=file)
