"""Starts each framework through its public entry point. What differs by version is in matrix/trials."""

from __future__ import annotations

import dataclasses
import glob
import importlib
import json
import os
import runpy
import sys
from typing import Any

import torch
import transformers

from ..reporter import Reporter, SkippedError
from .model import takes_images
from .samples import EVALUATION_FILE, FILE, REWARDS, read_samples


def find_checkpoint(step: int) -> str:
    found = glob.glob(f"train/**/checkpoint-{step}", recursive=True)
    if not found:
        raise SkippedError("the first run saved no checkpoint")
    return found[0]


def _import(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def _list_arguments(spec: dict[str, Any]) -> dict[str, Any]:
    arguments = {**spec["arguments"], "output_dir": "resume" if "resume" in spec else "train"}
    if "resume" in spec:
        arguments["resume_from_checkpoint"] = spec["resume"]
    if "deepspeed" in arguments:
        if not torch.cuda.is_available():  # this optional kernel would compile for a minute
            importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False
            gather = torch.distributed.all_gather_into_tensor  # unlike NCCL, Gloo refuses trained tensors
            torch.distributed.all_gather_into_tensor = lambda output_tensor, input_tensor, *args, **kwargs: (
                gather(output_tensor.detach(), input_tensor.detach(), *args, **kwargs)
            )
        # accelerate would do this, but it skips it because the probe has started the process group.
        importlib.import_module("deepspeed").init_distributed(torch.distributed.get_backend())
        path = f"deepspeed-{os.getpid()}.json"
        with open(path, "w") as file:
            json.dump(arguments["deepspeed"], file)
        arguments["deepspeed"] = path
    return arguments


def _make_config(reporter: Reporter, spec: dict[str, Any]) -> Any:
    config_class, arguments = _import(spec["config"]), _list_arguments(spec)
    if spec["parallelism"]:
        options = dict(spec["parallelism"])
        if "sp_size" in options:
            attention = spec["load"]["attn_implementation"] or "sdpa"
            handler = _import("accelerate.utils:DeepSpeedSequenceParallelConfig")
            options.update(sp_backend="deepspeed", sp_handler=handler(sp_attn_implementation=attention))
        arguments["parallelism_config"] = _import("accelerate:ParallelismConfig")(**options)
    unknown = _remove_unknown(config_class, arguments)
    if spec["lora"]:
        unknown += _remove_unknown(_import("peft:LoraConfig"), spec["lora"])
    reporter.send_data(unknown_arguments=" ".join(unknown))
    return config_class(**arguments)


def _remove_unknown(config_class: Any, arguments: dict[str, Any]) -> list[str]:
    unknown = sorted(arguments.keys() - {field.name for field in dataclasses.fields(config_class)})
    for name in unknown:
        del arguments[name]
    return unknown


def _load_model(spec: dict[str, Any]) -> Any:
    options = {key: getattr(torch, value) if "dtype" in key else value for key, value in spec["load"].items()}
    return getattr(transformers, spec["built"]["class"]).from_pretrained(spec["model_folder"], **options)


def _load_tokenizer(spec: dict[str, Any]) -> Any:
    return transformers.PreTrainedTokenizerFast.from_pretrained(spec["model_folder"])


def _make_adapter(spec: dict[str, Any]) -> Any:
    task = "SEQ_CLS" if spec["variant"] == "reward" else "CAUSAL_LM"
    return _import("peft:LoraConfig")(task_type=task, **spec["lora"]) if spec["lora"] else None


def _run_trainer(reporter: Reporter, spec: dict[str, Any]) -> None:
    config = _make_config(reporter, spec)  # first, because ZeRO-3 and FSDP change how a model loads
    model = _load_model(spec)
    if spec["lora"]:
        if config.gradient_checkpointing:
            model.enable_input_require_grads()
        model = _import("peft:get_peft_model")(model, _make_adapter(spec))
    splits = {"cp_size", "sp_size"} & {*spec["parallelism"]}
    pad = transformers.DataCollatorForSeq2Seq(_load_tokenizer(spec), pad_to_multiple_of=8 if splits else None)

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = dict(pad([dict(row) for row in rows]))
        if splits:
            batch["position_ids"] = torch.ones_like(batch.pop("attention_mask")).cumsum(1) - 1
        return {**batch, **_make_images(batch["input_ids"], model.config, spec)} if spec["images"] else batch

    data = {"train_dataset": read_samples(), "eval_dataset": read_samples(EVALUATION_FILE)}
    _train(transformers.Trainer(model=model, args=config, data_collator=collate, **data), spec)


def _train(trainer: Any, spec: dict[str, Any]) -> None:
    trainer.train(spec.get("resume"))
    if "resume" not in spec and spec["steps"]["saved"]:
        trainer.save_model("train-export")


def _make_images(ids: Any, config: Any, spec: dict[str, Any]) -> dict[str, Any]:
    count = int((ids == config.vision_start_token_id).sum()) if takes_images(config) else 0
    if not count:
        return {}
    vision = config.vision_config
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    pixels = torch.randn(16 * count, width, generator=torch.Generator().manual_seed(0))
    types = (
        {"mm_token_type_ids": (ids == config.image_token_id).int()} if spec["built"]["marks_images"] else {}
    )
    return {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]] * count), **types}


def _run_trl(reporter: Reporter, spec: dict[str, Any]) -> None:
    options = {"args": _make_config(reporter, spec), "model": _load_model(spec)}
    tokenizer = options[spec["tokenizer_argument"]] = _load_tokenizer(spec)
    if spec["method"] == "grpo":
        options["reward_funcs"], tokenizer.padding_side = [*REWARDS], "left"
    elif spec["variant"] in ("dpo", "kto") and not spec["lora"]:
        options["ref_model"] = _load_model(spec)
    elif spec["variant"] == "gkd":
        options["teacher_model"] = _load_model(spec | {"model_folder": spec["teacher_folder"]})
    datasets, has_images = importlib.import_module("datasets"), "images" in read_samples()[0]
    if has_images:
        processor = transformers.AutoProcessor.from_pretrained(spec["model_folder"])
        options[spec["tokenizer_argument"]] = processor
        processor.tokenizer.padding_side = tokenizer.padding_side

    def make_data(path: str) -> Any:
        data = datasets.Dataset.from_json(path)  # with a cache on disk, as a real data set has
        return data.cast_column("images", datasets.Sequence(datasets.Image())) if has_images else data

    options["train_dataset"] = make_data(FILE)
    if spec["streams"]:
        options["train_dataset"] = options["train_dataset"].to_iterable_dataset()
    if spec["evaluates"]:
        options["eval_dataset"] = make_data(EVALUATION_FILE)
    _train(_import(spec["trainer"])(peft_config=_make_adapter(spec), **options), spec)


def _run_module(reporter: Reporter, spec: dict[str, Any]) -> None:
    """As `python -m MODULE --flag value`."""
    if spec["images"]:
        _set_token_ids(_import(spec["template_class"]), spec)
    sys.argv = [spec["module"]]
    for name, value in _list_arguments(spec).items():
        words = value.split() if isinstance(value, str) else value if isinstance(value, list) else [value]
        if value is not None:
            sys.argv += [
                f"--{name}",
                *(each if isinstance(each, str) else json.dumps(each) for each in words),
            ]
    runpy.run_module(spec["module"], run_name="__main__")


def _set_token_ids(template: Any, spec: dict[str, Any]) -> None:
    """These classes hold the numbers that the tokens have in the real vocabulary."""
    for name in {"image_token_id", "video_token_id"} & {*vars(template)}:
        setattr(template, name, _load_tokenizer(spec).convert_tokens_to_ids(spec["shrink"]["tokens"][name]))
    for subclass in template.__subclasses__():
        _set_token_ids(subclass, spec)


def _run_function(reporter: Reporter, spec: dict[str, Any]) -> None:
    _import(spec["function"])(_list_arguments(spec))


DRIVERS = {"trainer": _run_trainer, "trl": _run_trl, "module": _run_module, "function": _run_function}
