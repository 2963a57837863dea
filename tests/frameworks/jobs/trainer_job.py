import time

from transformers import Trainer, TrainerCallback, TrainingArguments
from workload import MICROBATCHES, MISTAKE, STEPS, Model, Samples, training_samples


class Uploader(TrainerCallback):
    def on_log(self, arguments, state, control, **_):
        if MISTAKE == "upload" and state.is_world_process_zero:
            time.sleep(0.5)  # upload


arguments = TrainingArguments(
    output_dir="output",
    max_steps=STEPS,
    gradient_accumulation_steps=MICROBATCHES,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    eval_strategy="steps",
    eval_steps=6,
    logging_steps=4,
    save_steps=12,
    report_to="none",
    ddp_backend="gloo",
    use_cpu=True,
)
evaluated = Samples(12, training=False)
trainer = Trainer(Model(), arguments, train_dataset=training_samples(), eval_dataset=evaluated)
trainer.add_callback(Uploader())
trainer.train()
if MISTAKE == "evaluate":
    if trainer.is_world_process_zero():
        trainer.evaluate()  # evaluate
    trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
