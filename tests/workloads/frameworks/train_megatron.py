"""megatron-core's GPT under torchrun, in two pipeline stages of two tensor-parallel ranks each."""

import functools
import random

import harness
import loop
import plant
import recipe
import torch
import torch.distributed as dist

# megatron-core names this function as it is imported, and PyTorch no longer has it.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

TENSOR_RANKS = 2
STAGES = 2
VOCABULARY = 128
# The double then takes about a tenth of a second over a step.
SEQUENCES_A_BATCH = 2_200

device = loop.init()
# The double computes nothing, and so cannot size the Python objects that the optimizer gathers as it is built.
dist.all_gather_object = functools.partial(dist.all_gather_object, group=dist.new_group(backend="gloo"))
parallel_state.initialize_model_parallel(TENSOR_RANKS, STAGES)
model_parallel_cuda_manual_seed(1)
config = TransformerConfig(
    num_layers=STAGES,
    hidden_size=recipe.WIDTH,
    num_attention_heads=TENSOR_RANKS,
    tensor_model_parallel_size=TENSOR_RANKS,
    pipeline_model_parallel_size=STAGES,
    pipeline_dtype=torch.float32,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    vocab_size=VOCABULARY,
    max_sequence_length=recipe.LENGTHS[1],
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
).to(device)
gpt.decoder.layers[0].mlp.register_forward_pre_hook(
    lambda module, inputs: (recipe.Midpoint.apply(inputs[0], module.training), *inputs[1:])
)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
config.no_sync_func = model.no_sync
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-6, clip_grad=1.0), [model])
# All the ranks work on the same batch, so they draw the same lengths.
lengths = random.Random(1)


def run_batches(batches, count, forward_only):
    length = lengths.randint(*recipe.LENGTHS)

    def forward(batches, model):
        next(batches)
        tokens = torch.zeros(SEQUENCES_A_BATCH, length, dtype=torch.long, device=device)
        losses = model(tokens, tokens, None, labels=tokens)
        return losses, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})

    return get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=batches,
        model=model,
        num_microbatches=count,
        seq_length=length,
        micro_batch_size=SEQUENCES_A_BATCH,
        forward_only=forward_only,
    )


def train_step(batches):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    results = run_batches(batches, recipe.ACCUMULATION, forward_only=False)
    plant.at("optimizer")
    optimizer.step()
    harness.end_step()
    return results


def evaluate():
    model.eval()
    held_out = recipe.loader(recipe.evaluation_set(replicas=1), is_sharded=False)
    with torch.no_grad():
        run_batches(iter(held_out), len(held_out), forward_only=True)
    plant.at("evaluation")
    model.train()


def log(step, results):
    # Only the last stage has the loss.
    loss = results[-1]["loss"] if results else torch.zeros((), device=device)
    dist.all_reduce(loss, group=parallel_state.get_pipeline_model_parallel_group())
    recipe.log_loss(step, loss)


def save():
    plant.at("checkpoint")
    torch.save(gpt.state_dict(), f"{recipe.OUTPUT}/shard-{harness.rank}.pt")
    dist.barrier()


training = recipe.loader(recipe.training_set(replicas=1), is_sharded=False)
for _ in range(recipe.EPOCHS):
    batches = iter(training)
    for step in range(1, recipe.STEPS_AN_EPOCH + 1):
        results = train_step(batches)
        if step % recipe.STEPS_A_LOG == 0:
            log(step, results)
    evaluate()
    save()
