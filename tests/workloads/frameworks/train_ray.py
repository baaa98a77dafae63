"""Ray Train, on a cluster that this driver starts. Each rank is an actor, which trains on a thread of its own."""

import tempfile

import harness
import loop
import ray
import ray.train.torch
import recipe
import torch


def report(model, optimizer):
    with tempfile.TemporaryDirectory(dir=recipe.OUTPUT) as folder:
        checkpoint = None
        if harness.rank == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/state.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({}, checkpoint=checkpoint)


def train():
    model = ray.train.torch.prepare_model(recipe.Model())
    harness.join(ray.train.get_context().get_world_rank())
    loop.train(model, ray.train.torch.get_device(), no_sync=model.no_sync, save=report, workers=0)


ray.init(
    num_cpus=harness.SIZE,
    num_gpus=harness.SIZE if harness.IS_ON_GPU else 0,
    object_store_memory=100 << 20,
    include_dashboard=False,
    _node_ip_address="127.0.0.1",
    # The paths of its sockets must be short.
    _temp_dir="/dev/shm/ray",
)
ray.train.torch.TorchTrainer(
    train,
    torch_config=ray.train.torch.TorchConfig(backend=harness.BACKEND),
    scaling_config=ray.train.ScalingConfig(num_workers=harness.SIZE, use_gpu=harness.IS_ON_GPU),
    run_config=ray.train.RunConfig(
        storage_path=recipe.OUTPUT, checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1)
    ),
).fit()
