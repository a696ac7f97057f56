"""The training data. Samples differ in length, in masks and in modality, so that the ranks differ too."""

from __future__ import annotations

import json
import os
import random
import re
import string
from typing import Any

from .model import takes_images
from .tokens import END, IMAGE, IMAGE_END, IMAGE_START, MASK_MARKER

FILE = "data/samples.jsonl"
EVALUATION_FILE = "data/evaluation.jsonl"
UNDESIRABLE_MARKER = "!"  # in KTO's prompts
# In GRPO's prompts. Real jobs have groups whose rewards are all equal, and rewards that do not apply.
_CONSTANT_MARKER, _UNSCORED_MARKER = "=+=", "=-="
_LONG = 280  # more than one chunk of a chunked loss
_OVERLONG_SAMPLE, _OVERLONG = 3, 800  # more than every framework's limit in the trial


def _find(pattern: str, completion: Any) -> list[str]:
    """Rewards depend only on characters that every way of decoding keeps."""
    return re.findall(pattern, completion if isinstance(completion, str) else completion[-1]["content"])


def _apply_markers(scores: list[int], columns: dict[str, Any], marked: dict[str, Any]) -> list[Any]:
    prompts = map(str, columns.get("prompts") or columns.get("messages") or [""] * len(scores))
    return [
        next((value for marker, value in marked.items() if marker in prompt), float(score))
        for score, prompt in zip(scores, prompts, strict=True)
    ]


def reward_capitals(completions: list[Any], **columns: Any) -> list[Any]:
    scores = [sum(map(ord, _find("[A-Z]", text))) % 7 for text in completions]
    return _apply_markers(scores, columns, {_CONSTANT_MARKER: 0.7})


def reward_digits(completions: list[Any], **columns: Any) -> list[Any]:
    scores = [sum(map(int, _find("[0-9]", text))) % 5 for text in completions]
    return _apply_markers(scores, columns, {_CONSTANT_MARKER: 0.1, _UNSCORED_MARKER: None})


REWARDS = [reward_capitals, reward_digits]


def score_constantly(name: str, columns: dict[str, Any]) -> list[float]:
    """One score for each prompt, whatever its completion. Sums of these scores are not exact."""
    asked = columns.get("prompts") or [
        [m for m in each if m["role"] == "user"] for each in columns["messages"]
    ]
    return [
        random.Random(name + re.sub(r"0x\w+", "", str(each))).randint(1, 99) / 100 for each in asked
    ]  # images print addresses


def write_samples(spec: dict[str, Any], tokenizer: Any, config: Any) -> list[dict[str, str]]:
    """Returns the texts of each sample."""
    generator = random.Random(0)

    def write_text(length: int) -> str:
        letters = generator.sample(string.ascii_letters, 6)  # so that each sample has its own gradient
        return "".join(generator.choices(letters, k=length))

    samples, lines = [], []
    os.makedirs("data", exist_ok=True)
    for number in range(spec["samples"]):
        longest = 48 if spec["method"] == "sft" else 16  # DPO adds up log-probabilities in bf16
        is_long = number % 7 == 3 and spec["method"] == "sft"
        sample = {
            "prompt": write_text(generator.randint(8, 20)),
            "answer": write_text(_LONG if is_long else generator.randint(3, longest)),
            "rejected": write_text(generator.randint(3, longest)),
        }
        if number == 10 and spec["packs"] and "overlong" in spec:
            sample["answer"] = write_text(spec["overlong"])
        if number == _OVERLONG_SAMPLE and spec["truncates"]:
            whole = write_text(_OVERLONG)
            sample |= {"answer": whole, "beginning": whole[:100]}
        prompt = sample["prompt"] + MASK_MARKER * (number == 0 and spec["masks_a_batch"])
        is_undesirable = spec["variant"] == "kto" and number % 5 in (1, 2)
        prompt += UNDESIRABLE_MARKER * is_undesirable
        if spec["method"] == "grpo":
            prompt += {4: _UNSCORED_MARKER * spec.get("skips_rewards", False), 6: _CONSTANT_MARKER}.get(
                number, ""
            )
        has_image = spec["images"] == "all" or (spec["images"] == "some" and number % 3 == 0)
        has_image = has_image and takes_images(config)
        prompt = spec.get("image_tag", IMAGE_START + IMAGE * 4 + IMAGE_END) * has_image + prompt
        row = json.loads(
            string.Template(json.dumps(spec["row"])).substitute(
                sample, prompt=prompt, field=spec["text_field"]
            )
        )
        row |= {"label": not is_undesirable} if spec["variant"] == "kto" else {}
        if number % 7 == 5 and spec["method"] != "grpo" and spec.get("has_history", True):
            sample |= _add_earlier_turn(row, write_text(8), write_text(8))
        sample |= _add_parts(row, spec["message_parts"], number)
        if spec["images"] and "image_tag" in spec and takes_images(config):  # the framework reads it itself
            row["images"] = [_write_image(number)] if has_image else []
        samples.append(sample)
        lines.append(json.dumps(_tokenize(row, tokenizer) if spec["format"] == "tokens" else row) + "\n")
    # For SFT, the last batch of the evaluation is incomplete.
    for path, rows in ((FILE, lines), (EVALUATION_FILE, lines[1 : 8 if spec["method"] == "sft" else 9])):
        with open(path, "w") as file:
            file.writelines(rows)
    for name, content in (spec["files"] | (spec.get("image_files", {}) if "images" in row else {})).items():
        with open(os.path.join("data", name), "w") as file:
            json.dump(content, file)
    return samples


def _add_earlier_turn(row: dict[str, Any], question: str, reply: str) -> dict[str, str]:
    """Returns its texts, or nothing if the row is not a conversation."""
    turn = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    for key, earlier in (("messages", turn), ("prompt", turn), ("history", [[question, reply]])):
        if isinstance(row.get(key), list):
            row[key] = earlier + row[key]
            return {"question": question, "reply": reply}
    return {}


def _add_parts(row: dict[str, Any], parts: list[str], number: int) -> dict[str, str]:
    """Gives some conversations a system prompt, reasoning or a tool call. Returns the new texts."""
    part = {1: "system", 2: "reasoning", 4: "call"}.get(number % 7)
    messages = row.get("messages") or (row["prompt"] if isinstance(row.get("prompt"), list) else [])
    text, result = ("".join(random.Random(number + at).sample(string.ascii_letters, 8)) for at in (0, 1000))
    if part not in parts or not (messages or "system" in row):
        return {}
    if part == "call":
        call = json.dumps({"name": "find", "arguments": {"text": text}})
        messages[-1:-1] = [{"role": "tool_call", "content": call}, {"role": "tool", "content": result}]
        return {"call": text, "result": result}
    if part == "reasoning":
        holder, key = (messages[-1], "content") if messages else (row, "output")
        holder[key] = f"<think>\n{text}\n</think>\n\n{holder[key]}"
    elif messages:
        messages.insert(0, {"role": "system", "content": text})
    else:
        row["system"] = text
    return {part: text}


def _write_image(number: int) -> str:
    path = os.path.abspath(f"data/{number}.ppm")
    with open(path, "wb") as image:
        image.write(b"P6 64 64 255 " + random.Random(number).randbytes(3 * 64 * 64))
    return path


def read_samples(path: str = FILE) -> list[dict[str, Any]]:
    with open(path) as file:
        return [json.loads(line) for line in file]


def _tokenize(row: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    prompt = tokenizer(row["prompt"])["input_ids"]
    answer = tokenizer(row["completion"] + END)["input_ids"]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
