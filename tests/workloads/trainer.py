"""Hugging Face's Trainer with a tiny model over gloo. Its frames lie between this script's."""

import os
import pdb

import script
import torch
import transformers

torch.set_num_threads(1)
SHARD = f"{script.DIR}/shard"


class Plant:
    # It runs at the start of each step.
    fault = None
    is_shard_stuck = False
    is_evaluation_stuck = False


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        if Plant.is_shard_stuck:
            os.mkfifo(SHARD)
            open(SHARD).close()  # blocks here
        tokens = torch.arange(8)
        return {"input_ids": tokens, "labels": tokens}


class Callback(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if Plant.fault:
            Plant.fault()

    def on_prediction_step(self, args, state, control, **kwargs):
        if Plant.is_evaluation_stuck:
            os.read(os.pipe()[0], 1)


def debug():
    """Nobody types at this prompt."""
    pdb.Pdb(stdin=open(os.pipe()[0]), stdout=open(os.devnull, "w")).set_trace()
    return None


def compile_with(backend):
    torch.compile(torch.nn.ReLU(), backend=backend)(torch.ones(1))


config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
model = transformers.GPT2LMHeadModel(config)
callbacks = [Callback()]


def train(steps=1_000_000, save_strategy="no", **options):
    arguments = transformers.TrainingArguments(
        output_dir=script.DIR,
        max_steps=steps,
        use_cpu=True,
        ddp_backend="gloo",
        dataloader_num_workers=1,
        dataloader_pin_memory=False,
        per_device_train_batch_size=1,
        save_strategy=save_strategy,
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    data = {"train_dataset": Samples(), "eval_dataset": Samples()}
    trainer = transformers.Trainer(model=model, args=arguments, callbacks=callbacks, **data)
    trainer.train()  # trains


script.run(globals())
