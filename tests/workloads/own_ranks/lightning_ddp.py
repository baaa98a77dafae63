"""Lightning. Rank 0 sets the job's variables after it has started, and then runs this script again for each other rank.

With $STAYS_AWAY it then blocks, before it meets them.
"""

import os
import signal
import time

import lightning
import steering
import torch
from lightning.pytorch.strategies import DDPStrategy


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def on_train_batch_end(self, outputs, batch, index):
        if index == 12:
            steering.serve(self.global_rank)

    def training_step(self, batch, index):
        time.sleep(0.02)
        steering.fault()
        loss = self.layer(batch).mean()
        loss.item()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-9)


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.ones(16)


class Strategy(DDPStrategy):
    def setup_distributed(self):
        if "STAYS_AWAY" in os.environ and self.local_rank == 0:
            signal.pause()  # stays away
        super().setup_distributed()

    # The double computes nothing, so each rank keeps its own answer.
    def broadcast(self, value, src=0):
        return value

    def reduce_boolean_decision(self, decision, all=True):
        return decision


lightning.Trainer(
    accelerator="cuda" if steering.BACKEND == "nccl" else "cpu",
    devices=steering.SIZE,
    strategy=Strategy(),
    max_epochs=1,
    barebones=True,
).fit(Module(), torch.utils.data.DataLoader(Rows()))
