"""A Hugging Face Trainer script that knows nothing of commlens. One rank's tokenising is slow.

commlens run -- torchrun --standalone --nproc-per-node 2 examples/trainer_script.py
"""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

arguments = TrainingArguments(
    "output", max_steps=30, save_strategy="no", report_to="none", ddp_backend="gloo", use_cpu=True
)


def tokenise(texts: list[str]) -> dict[str, torch.Tensor]:
    time.sleep(0.08 * arguments.process_index)
    tokens = torch.randint(100, (len(texts), 16))
    return {"input_ids": tokens, "labels": tokens}


model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2))
trainer = Trainer(model, arguments, data_collator=tokenise, train_dataset=["text"] * 480)
trainer.train()
trainer.accelerator.wait_for_everyone()
trainer.accelerator.end_training()
