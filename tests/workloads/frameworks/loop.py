"""A training loop in plain PyTorch, for the jobs whose framework brings none."""

import contextlib
import os

import harness
import plant
import recipe
import torch
import torch.distributed as dist


def init():
    """For a rank that torchrun started. Returns its device."""
    rank = int(os.environ["RANK"])
    device = torch.device("cuda", rank) if harness.IS_ON_GPU else torch.device("cpu")
    if harness.IS_ON_GPU:
        torch.cuda.set_device(device)
    dist.init_process_group(harness.BACKEND)
    harness.join(rank)
    return device


def evaluate(model, batches, device):
    model.eval()
    total = torch.zeros((), device=device)
    with torch.no_grad():
        for batch in batches:
            total += model(batch["tokens"].to(device))["loss"]
    plant.at("evaluation")
    dist.all_reduce(total)
    model.train()
    return total.item()


def save_on_rank_0(model, optimizer):
    if harness.rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"{recipe.OUTPUT}/state.pt")
    dist.barrier()


def train(model, device, *, no_sync, save, workers):
    optimizer = recipe.optimizer(model.parameters())
    batches = recipe.loader(recipe.training_set(), workers)
    held_out = recipe.loader(recipe.evaluation_set())
    step = 0
    for epoch in range(recipe.EPOCHS):
        batches.sampler.set_epoch(epoch)
        for number, batch in enumerate(batches, 1):
            ends_step = number % recipe.ACCUMULATION == 0
            with contextlib.nullcontext() if ends_step else no_sync():
                loss = model(batch["tokens"].to(device, non_blocking=True))["loss"]
                loss.backward()
            if not ends_step:
                continue
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            harness.end_step()
            step += 1
            if step % recipe.STEPS_A_LOG == 0:
                recipe.log_loss(step, loss.detach())
        evaluate(model, held_out, device)
        plant.at("checkpoint")
        save(model, optimizer)
