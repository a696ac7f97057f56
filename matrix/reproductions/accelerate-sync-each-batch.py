import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin

plugin = GradientAccumulationPlugin(num_steps=4, sync_each_batch=True)
accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
with accelerator.accumulate(accelerator.prepare(torch.nn.Linear(1, 1))):
    assert not accelerator.sync_gradients, "the optimizer steps after the first of four micro-batches"
