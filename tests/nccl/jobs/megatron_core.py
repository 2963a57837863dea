"""A GPT on four ranks: two pipeline stages, each of them tensor-parallel."""

import torch
import torch.distributed as dist
from layers import STEPS, Kernels
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(2, 2, create_gloo_process_groups=False)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=2,
    hidden_dropout=0,
    attention_dropout=0,
    tensor_model_parallel_size=2,
    pipeline_model_parallel_size=2,
    pipeline_dtype=torch.float32,
    batch_p2p_sync=False,
    use_cpu_initialization=True,
)
stage = {
    "pre_process": parallel_state.is_pipeline_first_stage(),
    "post_process": parallel_state.is_pipeline_last_stage(),
}
model = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), 32, 8, **stage).cuda()
[layer] = model.decoder.layers
layer.mlp.register_forward_pre_hook(lambda _, given: (Kernels.apply(given[0]), *given[1:]))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens = torch.arange(8).repeat(2, 1).cuda()
mask = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1).cuda()


def forward(_, model):
    return model(tokens, tokens, mask, labels=tokens), lambda losses: (losses.mean(), {})


for _ in range(STEPS):
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(()),
        model=model,
        num_microbatches=2,
        seq_length=8,
        micro_batch_size=2,
    )
    optimizer.step()
    optimizer.zero_grad()
results = [each.detach().sum() for each in layer.parameters()]
