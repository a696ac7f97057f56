from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, DistributedSampler

Accelerator(cpu=True)
sampler = DistributedSampler(range(8), num_replicas=1, rank=0)
loader = prepare_data_loader(DataLoader(range(8), sampler=sampler), num_processes=2, process_index=0)
loader.set_epoch(3)
assert sampler.epoch == 3
