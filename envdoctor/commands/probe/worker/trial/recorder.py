"""Records what a Trainer does: each micro-batch, the weights after each step, and what it logs."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
import transformers

from ..reporter import Reporter, SkippedError
from . import generation
from .model import list_weights, takes_images
from .optimizer import StepControl
from .recorded import EVALUATION
from .rewards import score_examples
from .samples import REWARDS, score_constantly
from .tokens import MASK_MARKER

_OTHER_MODALITIES = r"vision|visual|audio|multi_modal"
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module|base_model\.model|base_layer(?!.*lora_)|original_module)\."
)


def install(reporter: Reporter, spec: dict[str, Any], store: Any, run: str, rank: int) -> None:
    """Every supported framework trains through a subclass of Trainer."""
    recorder = Recorder(reporter, spec, store, run, rank)
    train = transformers.Trainer.train

    @functools.wraps(train)
    def record_and_train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.attach(trainer)
        result = train(trainer, *args, **kwargs)
        recorder.finish()
        return result

    transformers.Trainer.train = record_and_train
    if spec["method"] == "grpo":
        (generation.watch_vllm if spec["uses_engine"] else generation.watch_transformers)(recorder)


class Recorder(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, reporter: Reporter, spec: dict[str, Any], store: Any, run: str, rank: int) -> None:
        self.reporter, self.spec, self.store, self.run, self.rank = reporter, spec, store, run, rank
        self.step = self.epoch = 0  # `step` counts those that have ended
        self.is_evaluating = False
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(spec["model_folder"])
        self.log: dict[str, Any] = {"batches": [], "rollouts": [], "rates": []}
        self.log |= {"sums": {}, "logged": {}, "sampling": {}, "optimizer_sum": 0}

    def attach(self, trainer: Any) -> None:
        self.trainer, spec = trainer, self.spec
        trainer.add_callback(self)
        if spec["driver"] in ("trainer", "trl") and not (
            spec["images"] and takes_images(trainer.model.config)
        ):
            for name, weight in trainer.model.named_parameters():
                if re.search(_OTHER_MODALITIES, name):  # the job's data would use them, but ours does not
                    weight.requires_grad_(False)
        self._record_calls("compute_loss" if spec["generates"] else "training_step", False)
        self._record_calls("prediction_step", True)
        if spec["method"] == "grpo":
            trainer.reward_funcs[:] = map(self._wrap_reward, REWARDS)
        if spec["masks_a_batch"]:
            marker = self.tokenizer.convert_tokens_to_ids(MASK_MARKER)
            trainer.data_collator = _MaskingCollator(trainer.data_collator, marker)

    def _wrap_reward(self, reward: Any) -> Any:
        """In one step, no reward differs within any group, as when a task is too easy or too hard."""

        @functools.wraps(reward)
        def score(completions: list[Any], **columns: Any) -> Any:
            if self.step + 1 < self.spec["steps"]["constant"]:
                return reward(completions, **columns)
            self.log["is_constant"] = True
            return score_constantly(reward.__name__, columns)

        return score

    def _record_calls(self, name: str, evaluates: bool) -> None:
        method = getattr(self.trainer, name)

        @functools.wraps(method)
        def record_and_call(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.is_evaluating and (not evaluates or (self.step == 1 and not self.spec["generates"])):
                with self.own_work():
                    self._record_batch(inputs, EVALUATION if evaluates else self.step + 1)
            was_evaluating, self.is_evaluating = self.is_evaluating, self.is_evaluating or evaluates
            self.reporter.begin("evaluation" if self.is_evaluating else "training")
            result = method(model, inputs, *args, **kwargs)
            self.is_evaluating = was_evaluating
            return result

        setattr(self.trainer, name, record_and_call)

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        self.reporter.begin("recording")
        try:
            yield
        except Exception as error:
            raise SkippedError(f"recording failed with {type(error).__name__}: {error}"[:300]) from error
        self.reporter.begin("training")

    def _record_batch(self, inputs: Any, step: int | str) -> None:
        tensors = dict(_list_tensors(inputs[0] if isinstance(inputs, list) else inputs))
        self.store.set(f"{self.run}/{self.rank}/{len(self.log['batches'])}", safetensors.torch.save(tensors))
        self.log["batches"].append((step, self.epoch))

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        scaler = getattr(self.trainer.accelerator, "scaler", None)
        if scaler is not None:  # with the default, fp16 would skip the first steps
            scaler._init_scale = 256.0
        self.log["first_step"] = state.global_step
        with self.own_work():
            self.control = StepControl(self.trainer, self.spec)
            # Float32 weights can take smaller steps, which keep training stable. A weight sync needs large ones.
            is_exact = all(
                w.dtype == torch.float32 for w in self.trainer.model.parameters() if w.requires_grad
            )
            is_exact = is_exact and not (self.spec["uses_engine"] or self.trainer.is_fsdp_enabled)
            self.log["step_size"] = self.spec["step_size"] / (4 if is_exact else 1)
            self._record_step(state.global_step)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.epoch += 1

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if len(self.log["rates"]) > self.step - self.log["first_step"]:
            return  # old releases begin a step again with each epoch
        steps, size, decay = self.spec["steps"], self.log["step_size"], 0.0
        limit = self.spec["arguments"]["max_grad_norm"]
        with self.own_work():
            if self.step + 1 == steps["decayed"]:
                size, decay = 1e-6, self.spec["decay"]
            elif self.step + 1 == steps["clipped"] and limit and (norm := self._share_norm()):
                limit, size = self.log["clipping"] = norm / 4, size * 4
            self.log["rates"].append(self.control.begin(size, decay, limit))

    def _share_norm(self) -> float:
        """The smallest gradient norm that rank 0 has logged."""
        norms = [
            value for key, value in self.log["logged"].items() if key.startswith("grad_norm") and value > 0
        ]
        if self.rank == 0:
            self.store.set(f"{self.run}/norm", str(min(norms, default=0)))
        return float(self.store.get(f"{self.run}/norm"))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with self.own_work():
            self.control.end()
            self._record_step(state.global_step)
        control.should_evaluate = self.spec["evaluates"] and self.step == 1
        control.should_save = self.run == "train" and self.step == self.spec["steps"]["saved"]
        self.reporter.begin("saving" if control.should_save else "training")

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.reporter.begin("saving" if control.should_save else "training")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        for name in ("grad_norm", "loss", "eval_loss"):
            if isinstance(logs.get(name), float):
                self.log["logged"].setdefault(f"{name} {state.global_step}", logs[name])

    def _record_step(self, step: int) -> None:
        self.step, weights = step, _gather_weights(self.trainer.model, self.spec)
        self.log["sums"][step] = sum(float(each.double().abs().sum()) for each in weights.values())
        if step == self.spec["steps"]["saved"] + 1:
            self.log["optimizer_sum"] = self.control.sum_second_moments()
        if self.rank == 0:
            safetensors.torch.save_file(weights, f"{self.run}-{step}.safetensors")

    def finish(self) -> None:
        with self.own_work():
            simple, model = (str, int, float, type(None), list), self.trainer.model
            # Some trainers keep the settings of their loss outside of their arguments.
            own = {name: getattr(self.trainer, name, None) for name in self.spec["trainer_settings"]}
            arguments = {**own, **vars(self.trainer.args), **{k: v for k, v in own.items() if v is not None}}
            self.log["arguments"] = {
                key: getattr(value, "value", value)  # of an enum
                for key, value in arguments.items()
                if isinstance(value, (*simple, enum.Enum))
            }
            self.log["scales"] = {
                re.sub(_WRAPPERS, "", f"{name}.lora_").removesuffix(".lora_"): module.scaling.get("default")
                for name, module in model.named_modules()
                if isinstance(vars(module).get("scaling"), dict)
            }
            self.log["rewards"] = score_examples(self.spec, self.trainer.args, self.tokenizer)
            self.log["aliases"] = _list_aliases(model)
            self.log["counts_tokens"] = getattr(self.trainer, "model_accepts_loss_kwargs", True)
            self.store.set(f"{self.run}/{self.rank}", json.dumps(self.log, default=str))
        self.reporter.begin("saving")


class _MaskingCollator:
    def __init__(self, collate: Any, marker: int) -> None:
        self.collate, self.marker = collate, marker

    def __getattr__(self, name: str) -> Any:
        return getattr(self.collate, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = self.collate(*args, **kwargs)
        if "input_ids" in batch and (batch["input_ids"] == self.marker).any():
            for key in {"labels", "shift_labels"} & set(batch):
                batch[key] = torch.full_like(batch[key], -100)
        return batch


def _list_tensors(inputs: Any) -> Iterator[tuple[str, Any]]:
    for name, value in inputs.items():
        if torch.is_tensor(value):
            yield name, value.detach().cpu().clone().contiguous()
        elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
            yield from _list_tensors(value if isinstance(value, Mapping) else vars(value))


def _gather_weights(model: Any, spec: dict[str, Any]) -> dict[str, Any]:
    """Whole copies, under the names that the unwrapped model uses. Every rank must call this."""
    from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp

    with contextlib.ExitStack() as stack:
        if Fsdp.fsdp_modules(model):
            stack.enter_context(Fsdp.summon_full_params(model, writeback=False))
        weights = {}
        for name, weight in list_weights(model):
            whole = _gather_zero3(weight) if hasattr(weight, "ds_tensor") else weight.detach()
            if hasattr(whole, "full_tensor"):  # NCCL cannot gather shards that FSDP keeps on the CPU
                whole = whole.to(whole.device_mesh.device_type).full_tensor()
            plain, frozen = re.sub(_WRAPPERS, "", name), "" if weight.requires_grad else "frozen "
            if spec["sharing"] > 1:
                whole = _gather_slices(whole, spec["built"]["shapes"].get(plain, whole.shape))
            weights[frozen + plain] = whole.cpu().clone().contiguous()
        return weights


def _gather_slices(part: Any, shape: Any) -> Any:
    """Tensor parallelism gives each rank a slice, along the one dimension that is shorter than it should be."""
    for dimension in (at for at, size in enumerate(shape) if size != part.shape[at]):
        parts = [torch.empty_like(part) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(parts, part.contiguous())
        return torch.cat(parts, dimension)
    return part


def _gather_zero3(weight: Any) -> Any:
    """Without DeepSpeed's own functions, which would change the state that is being tested."""
    part = weight.ds_tensor.detach().to("cuda" if torch.distributed.get_backend() == "nccl" else "cpu")
    parts = [torch.empty_like(part) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(parts, part)
    return torch.cat(parts)[: weight.ds_numel].view(weight.ds_shape)


def _list_aliases(model: Any) -> dict[str, str]:
    """For each further name of a tied weight, its first name."""
    first = {id(weight): re.sub(_WRAPPERS, "", name) for name, weight in model.named_parameters()}
    names = {
        re.sub(_WRAPPERS, "", n): first[id(w)] for n, w in model.named_parameters(remove_duplicate=False)
    }
    return {name: target for name, target in names.items() if name != target}
