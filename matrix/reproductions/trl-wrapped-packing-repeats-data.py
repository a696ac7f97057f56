from datasets import Dataset
from trl import pack_dataset

rows = Dataset.from_dict({"input_ids": [[1, 2], [3, 4], [5, 6], [7, 8]]})
packed = list(pack_dataset(rows, 4, "wrapped", {"batch_size": 2})["input_ids"])
assert packed == [[1, 2, 3, 4], [5, 6, 7, 8]], packed
