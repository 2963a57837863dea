"""Takes the stage of ZeRO."""

import sys

import deepspeed
import torch
from workload import MICROBATCHES, MISTAKE, Model, training_samples

deepspeed.init_distributed("gloo")
model = Model()
zero = {"stage": int(sys.argv[1]), "sub_group_size": 2000, "stage3_param_persistence_threshold": 0}
engine = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    config={
        "train_batch_size": 2 * MICROBATCHES,
        "gradient_accumulation_steps": MICROBATCHES,
        "zero_optimization": zero,
    },
)[0]
for batch in torch.utils.data.DataLoader(training_samples(ranks=1)):
    engine.backward(engine(**batch)["loss"])
    engine.step()
    if MISTAKE == "save" and (engine.global_rank, engine.global_steps) == (0, 4):
        engine.save_checkpoint("saved")  # save
torch.distributed.destroy_process_group()
