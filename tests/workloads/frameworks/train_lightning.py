"""Lightning with its DDP strategy. No launcher starts it: rank 0 runs this script again for each other rank."""

import harness
import lightning
import plant
import recipe
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = recipe.Model()

    def setup(self, stage):
        harness.join(self.global_rank)

    def train_dataloader(self):
        return recipe.loader(recipe.training_set(), workers=1, is_sharded=False)

    def val_dataloader(self):
        return recipe.loader(recipe.evaluation_set(), is_sharded=False)

    def configure_optimizers(self):
        return recipe.optimizer(self.parameters())

    def training_step(self, batch, index):
        loss = self.model(batch["tokens"])["loss"]
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % recipe.ACCUMULATION != 0:
            return
        harness.end_step()
        if self.global_step % recipe.STEPS_A_LOG == 0:
            plant.at("logging")

    def validation_step(self, batch, index):
        self.log("held_out_loss", self.model(batch["tokens"])["loss"], sync_dist=True, batch_size=1)

    def on_validation_epoch_end(self):
        plant.at("evaluation")

    def on_save_checkpoint(self, checkpoint):
        plant.at("checkpoint")


class OnDouble(DDPStrategy):
    """The double computes nothing, so each rank keeps its own answer. The ranks' answers are alike here."""

    def broadcast(self, value, src=0):
        self.barrier()
        return value

    def reduce_boolean_decision(self, decision, all=True):
        super().reduce_boolean_decision(decision, all)
        return decision


trainer = lightning.Trainer(
    accelerator="cuda" if harness.IS_ON_GPU else "cpu",
    devices=harness.SIZE,
    strategy=OnDouble() if harness.IS_ON_GPU else DDPStrategy(),
    max_epochs=recipe.EPOCHS,
    accumulate_grad_batches=recipe.ACCUMULATION,
    gradient_clip_val=1.0,
    logger=CSVLogger(recipe.OUTPUT, version=0),
    log_every_n_steps=recipe.STEPS_A_LOG,
    callbacks=[ModelCheckpoint(recipe.OUTPUT, filename="last", enable_version_counter=False)],
    num_sanity_val_steps=0,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Module())
