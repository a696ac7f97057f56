import importlib

importlib.import_module("transformers.modeling_utils")
transformers = importlib.import_module("transformers")
parser = transformers.HfArgumentParser(transformers.TrainingArguments)
try:
    parser.parse_args(["--output_dir", "out", "--deepspeed", "zero3.json"])
except SystemExit:
    raise AssertionError("--deepspeed does not take a path") from None
