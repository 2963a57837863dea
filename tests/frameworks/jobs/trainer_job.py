from transformers import Trainer, TrainingArguments
from workload import MICROBATCHES, STEPS, Model, Samples, training_samples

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
trainer.train()
trainer.accelerator.end_training()
