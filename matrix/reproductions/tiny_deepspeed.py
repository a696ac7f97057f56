"""A DeepSpeed engine in one process on a CPU, around a model whose gradient equals its input."""

import os
import sys

import torch


def make_engine(dtype=torch.float32, **config):
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    import deepspeed

    # Compiling this op takes minutes, and one process does not use it.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = torch.nn.Linear(8, 1, bias=False, dtype=dtype)
    torch.nn.init.zeros_(model.weight)
    plain = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=plain | config)[0]


def measure_update(engine, gradients, **options):
    """How far a weight falls after one micro-batch for each of these gradients."""
    for gradient in gradients:
        inputs = torch.full((1, 8), gradient, dtype=engine.module.weight.dtype)
        engine.backward(engine(inputs).sum(), **options)
        engine.step()
    return -engine.module.weight[0, 0].item()
