"""Two trainers and two rollout workers as Ray's actors. Each pair has a default group, and a third carries weights.

The test knows the trainers as 0 and 1, and the rollout workers as 2 and 3. With $SETS_VARIABLES each actor sets RANK
and MASTER_PORT for its pair. With $ONE_CLASS all have the same title.
"""

import os
import time

import ray
import steering

TRAINERS_PORT, ROLLOUTS_PORT, WEIGHTS_PORT = 29601, 29602, 29603


class Worker:
    def join(self, number, port):
        import torch
        import torch.distributed as dist

        self.device = torch.device("cpu")
        if steering.BACKEND == "nccl":
            self.device = torch.device("cuda", number)
            torch.cuda.set_device(self.device)
        self.number = number
        self.binding = {"device_id": self.device} if steering.BACKEND == "nccl" else {}
        self.values = torch.ones(port - 29600, 8, device=self.device)
        self.weights = torch.ones(64, device=self.device)
        if "SETS_VARIABLES" in os.environ:
            os.environ.update(RANK=str(number % 2), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            dist.init_process_group(steering.BACKEND, **self.binding)
        else:
            address = f"tcp://127.0.0.1:{port}"
            dist.init_process_group(steering.BACKEND, address, rank=number % 2, world_size=2, **self.binding)

    def join_weights(self, rank):
        import torch.distributed as dist

        c10d = dist.distributed_c10d
        store = dist.PrefixStore("weights", dist.TCPStore("127.0.0.1", WEIGHTS_PORT, 3, rank == 0))
        # PyTorch would else make the new communicator by splitting the default group's.
        dist.group.WORLD.bound_device_id = None
        self.group, _ = c10d._new_process_group_helper(
            3,
            rank,
            [],
            dist.Backend(steering.BACKEND),
            store,
            "weights",
            timeout=c10d.default_pg_timeout,
            **self.binding,
        )
        c10d._world.pg_group_ranks[self.group] = {rank: rank for rank in range(3)}

    def work(self, collectives):
        import torch.distributed as dist

        for _ in range(collectives):
            time.sleep(0.03)
            steering.fault()
            dist.all_reduce(self.values)
            self.values.sum().item()

    def share_weights(self):
        import torch.distributed as dist

        steering.fault("weights")
        dist.broadcast(self.weights, 0, group=self.group)
        dist.all_reduce(self.weights, group=self.group)
        self.weights.sum().item()

    def serve(self):
        steering.serve(self.number)


@ray.remote
class Trainer(Worker):
    pass


@ray.remote
class Rollout(Worker):
    pass


def iterate():
    """The rollout workers are done first, and wait for the weights."""
    work = [it.work.remote(3) for it in trainers] + [it.work.remote(1) for it in rollouts]
    ray.get(work + [it.share_weights.remote() for it in sharing])


# The paths of its sockets must be short.
ray.init(
    num_cpus=1,
    num_gpus=0,
    object_store_memory=80 << 20,
    include_dashboard=False,
    _node_ip_address="127.0.0.1",
    _temp_dir="/dev/shm/ray",
)
trainers = [Trainer.remote() for _ in range(2)]
rollouts = [(Trainer if "ONE_CLASS" in os.environ else Rollout).remote() for _ in range(2)]
actors = trainers + rollouts
sharing = trainers[:1] + rollouts
ray.get([it.join.remote(number, TRAINERS_PORT if number < 2 else ROLLOUTS_PORT) for number, it in enumerate(actors)])
ray.get([it.join_weights.remote(rank) for rank, it in enumerate(sharing)])
iterate()
ray.get([it.serve.remote() for it in actors])
while True:
    iterate()
