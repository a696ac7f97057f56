from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.utils.data import DataLoader, Sampler


class ByEpoch(Sampler):
    epoch = 0

    def __init__(self):
        pass

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(self.epoch, self.epoch + 4))


Accelerator(cpu=True)
loader = DataLoader(range(9), sampler=ByEpoch())
loader = prepare_data_loader(loader, num_processes=1, process_index=0)
loader.set_epoch(2)
resumed = [int(batch) for batch in skip_first_batches(loader, 1)]
assert resumed == [3, 4, 5], resumed
