"""DeepSpeed's ZeRO stage 2, under its own launcher."""

import os

import deepspeed
import harness
import loop
import plant
import recipe
import torch
from deepspeed.runtime.zero import stage_1_and_2 as zero


def always_false(check):
    """The check still runs, with its collectives and its waits for the device."""
    return lambda *args, **kwargs: bool(check(*args, **kwargs)) and False


# Only inference uses this operator, which would take a minute to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
if harness.IS_ON_GPU:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The double computes nothing, so the ranks would not agree on the answers.
    zero.DeepSpeedZeroOptimizer.has_overflow = always_false(zero.DeepSpeedZeroOptimizer.has_overflow)
    zero.is_invalid_grad_norm = always_false(zero.is_invalid_grad_norm)

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": recipe.ACCUMULATION,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000},
    "checkpoint": {"tag_validation": "Ignore"},
}

deepspeed.init_distributed(harness.BACKEND)
harness.join(torch.distributed.get_rank())
model = recipe.Model()
engine, *_ = deepspeed.initialize(model=model, optimizer=recipe.optimizer(model.parameters()), config=CONFIG)
batches = recipe.loader(recipe.training_set())
held_out = recipe.loader(recipe.evaluation_set())

for epoch in range(recipe.EPOCHS):
    batches.sampler.set_epoch(epoch)
    for batch in batches:
        loss = engine(batch["tokens"].to(engine.device))["loss"]
        engine.backward(loss)
        ends_step = engine.is_gradient_accumulation_boundary()
        engine.step()
        if not ends_step:
            continue
        harness.end_step()
        if engine.global_steps % recipe.STEPS_A_LOG == 0:
            recipe.log_loss(engine.global_steps, loss.detach())
    loop.evaluate(engine, held_out, engine.device)
    plant.at("checkpoint")
    engine.save_checkpoint(recipe.OUTPUT, tag="last")
