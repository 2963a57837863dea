import torch
import torch.distributed as dist
from layers import layers, loader
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("nccl")
model, device = layers(1), torch.device("cuda", torch.cuda.current_device())
stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), device)
schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in loader(seed=0):
    schedule.step(batch) if stage.is_first else schedule.step(target=batch)
    optimizer.step()
    optimizer.zero_grad()
results = [model[0].bias.detach().sum()]
