from datasets import Dataset
from trl import pack_dataset

packed = pack_dataset(Dataset.from_dict({"input_ids": [[1, 2, 3, 4, 5, 6]]}), 4)
assert list(packed["input_ids"]) == [[1, 2, 3, 4]], list(packed["input_ids"])
