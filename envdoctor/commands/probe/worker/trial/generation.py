"""Records what vllm or transformers generates for GRPO: the sampling settings, and each token's log-probability."""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import transformers

from .tokens import IMAGE_MARKS

if TYPE_CHECKING:
    from .recorder import Recorder

_ROWS = 4  # of each call
# Each with the value that means "off".
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


def _record_settings(recorder: Recorder, used: Any) -> None:
    """Keeps each setting that differs, as the value that the trainer was given and the one that was used."""
    for name, off in _SAMPLING.items():
        given, value = getattr(recorder.trainer.args, name, None), max(getattr(used, name, None) or off, 0)
        if given is not None and abs(max(given, 0) - value) > 1e-6:
            recorder.log["sampling"][name] = [given, value]


def watch_vllm(recorder: Recorder) -> None:
    engine_class = importlib.import_module("vllm").LLM
    generate = engine_class.generate

    @functools.wraps(generate)
    def generate_and_record(engine: Any, prompts: Any, sampling_params: Any, **kwargs: Any) -> Any:
        sampling_params.logprobs = sampling_params.logprobs or 0
        recorder.reporter.begin("generation")
        results = generate(engine, prompts, sampling_params, **kwargs)
        with recorder.own_work():
            if not recorder.is_evaluating and recorder.step < recorder.spec["steps"]["compared"]:
                _record_settings(recorder, sampling_params)
                for result in results[:_ROWS]:
                    output = result.outputs[0]
                    tokens = list(output.token_ids)
                    logps = [each[tokens[at]].logprob for at, each in enumerate(output.logprobs)]
                    recorder.log["rollouts"].append(
                        [recorder.step, [*result.prompt_token_ids], tokens, logps]
                    )
        return results

    engine_class.generate = generate_and_record


def watch_transformers(recorder: Recorder) -> None:
    """This method gets the settings after the model's own defaults have been merged in."""
    make_processors = transformers.GenerationMixin._get_logits_processor

    @functools.wraps(make_processors)
    def add_processor(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        processors = make_processors(model, generation_config, *args, **kwargs)
        if not recorder.is_evaluating and recorder.step < 2:  # later, rounding grows with the weights
            with recorder.own_work():
                _record_settings(recorder, generation_config)
                processors.insert(0, _make_listener(recorder))
        if recorder.spec["images"]:  # a completion with one of these would have more images than pixels
            marks = recorder.tokenizer.convert_tokens_to_ids(IMAGE_MARKS)
            processors.append(lambda _, scores: scores.index_fill(1, scores.new_tensor(marks).long(), -1e4))
        return processors

    transformers.GenerationMixin._get_logits_processor = add_processor


def _make_listener(recorder: Recorder) -> Callable[[Any, Any], Any]:
    """Each call shows which tokens were drawn from the scores of the call before."""
    pad, end = recorder.tokenizer.pad_token_id, recorder.tokenizer.eos_token_id
    rollouts: list[list[Any]] = []
    before: list[Any] = []

    def listen(input_ids: Any, scores: Any) -> Any:
        for row, ids in enumerate(input_ids[:_ROWS].tolist()):
            if not before:
                rollouts.append([recorder.step, [*itertools.dropwhile(pad.__eq__, ids)], [], []])
                recorder.log["rollouts"].append(rollouts[-1])
            elif not {pad, end} & {*rollouts[row][2]}:
                rollouts[row][2].append(ids[-1])
                rollouts[row][3].append(float(before[row][ids[-1]]))
        before[:] = scores[:_ROWS].float().log_softmax(-1).cpu()
        return scores

    return listen
