"""Gives a framework's own reward functions a good and a bad completion each."""

from __future__ import annotations

import importlib
import inspect
from typing import Any


def score_examples(spec: dict[str, Any], arguments: Any, tokenizer: Any) -> dict[str, Any]:
    """For each reward that the job names, the two scores of each example, or why it could not be called."""
    scores: dict[str, Any] = {}
    for name, examples in spec["rewards"].items():
        try:
            reward = _make_reward(spec["reward_table"], name, arguments, tokenizer)
            scores[name] = [_score(reward, each, tokenizer, spec["driver"] == "trl") for each in examples]
        except Exception as error:  # the way in which the trial calls it may be the cause
            return {"unchecked": f"{name}: {type(error).__name__}: {error}"[:200]}
    return scores


def _make_reward(table: str, name: str, arguments: Any, tokenizer: Any) -> Any:
    module, _, attribute = table.partition(":")
    found = getattr(importlib.import_module(module), attribute or name)
    reward = found[name] if attribute else found
    if not inspect.isclass(reward):
        return reward
    known = {**vars(arguments), "args": arguments, "tokenizer": tokenizer}
    return reward(**{key: known[key] for key in inspect.signature(reward).parameters if key in known})


def _score(reward: Any, example: dict[str, str], tokenizer: Any, chats: bool) -> list[float]:
    texts = [example["good"], example["bad"]]
    completions = [[{"role": "assistant", "content": text}] for text in texts] if chats else texts
    columns = {"solution": [example.get("solution")] * 2, "response_token_ids": tokenizer(texts)["input_ids"]}
    return [float(score or 0) for score in reward(completions, **columns)]
