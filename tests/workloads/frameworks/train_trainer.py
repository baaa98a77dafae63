"""Hugging Face's Trainer under torchrun."""

import harness
import plant
import recipe
import transformers


class Model(recipe.Model):
    def forward(self, tokens, return_loss=True):
        """Trainer evaluates a model that has no labels only if it has this parameter."""
        return super().forward(tokens)


class Callback(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        harness.end_step()

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            plant.at("logging")

    def on_evaluate(self, args, state, control, **kwargs):
        plant.at("evaluation")

    def on_save(self, args, state, control, **kwargs):
        plant.at("checkpoint")
        # Each checkpoint has the whole history, and would take longer than the one before.
        state.log_history.clear()


arguments = transformers.TrainingArguments(
    output_dir=recipe.OUTPUT,
    use_cpu=not harness.IS_ON_GPU,
    ddp_backend=harness.BACKEND,
    ddp_find_unused_parameters=False,
    num_train_epochs=recipe.EPOCHS,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    gradient_accumulation_steps=recipe.ACCUMULATION,
    logging_steps=recipe.STEPS_A_LOG,
    eval_strategy="epoch",
    prediction_loss_only=True,
    save_strategy="epoch",
    save_total_limit=1,
    report_to=[],
    disable_tqdm=True,
)
harness.join(arguments.process_index)
model = Model().to(arguments.device)
trainer = transformers.Trainer(
    model=model,
    args=arguments,
    train_dataset=recipe.training_set(),
    eval_dataset=recipe.evaluation_set(),
    optimizers=(recipe.optimizer(model.parameters()), None),
    callbacks=[Callback()],
)
trainer.train()
