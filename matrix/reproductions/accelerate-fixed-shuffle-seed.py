import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader


def list_order(seed):
    torch.manual_seed(seed)
    loader = prepare_data_loader(DataLoader(range(40), shuffle=True), num_processes=2, process_index=0)
    return [int(batch) for batch in loader]


Accelerator(cpu=True)
assert list_order(1) != list_order(2)
