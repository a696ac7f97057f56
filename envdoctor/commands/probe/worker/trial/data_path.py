"""Compares what reached the model with the samples that the trial wrote."""

from __future__ import annotations

import collections
from typing import Any

import torch

from ..reporter import SkippedError
from .losses import TokenSequence, has_kl_reward, split_sequences
from .recorded import RecordedRun
from .samples import REWARDS, read_samples
from .tokens import MASK_MARKER, render


class DataPath:
    def __init__(self, spec: dict[str, Any], samples: list[dict[str, str]], tokenizer: Any) -> None:
        self.spec, self.samples, self.tokenizer = spec, samples, tokenizer
        self.letters = {number: token for token, number in tokenizer.get_vocab().items() if len(token) == 1}

    def _decode(self, ids: Any) -> str:
        """One character for each token."""
        return "".join(self.letters.get(number, "|") for number in ids.tolist())

    def _find_samples(self, sequence: TokenSequence) -> list[int]:
        text = self._decode(sequence.ids)
        return [number for number, sample in enumerate(self.samples) if sample["prompt"] in text]

    def list_samples(self, batches: list[tuple[int, Any]]) -> list[int]:
        sequences = [sequence for _, batch in batches for sequence in split_sequences(batch)]
        return [number for sequence in sequences for number in self._find_samples(sequence)]

    def count_samples(self, run: RecordedRun) -> dict[str, Any]:
        first, second = (run.read_batches(epoch=epoch) for epoch in (1, 2))
        seen, beginnings = self.list_samples(first), []
        for batches in (first, second):
            of_rank = [each for each in batches if each[0] == 0][: self.spec["accumulation"]]
            beginnings.append(self.list_samples(of_rank))
        if not second:
            return {}  # the first epoch did not end
        with_system = {number for number, sample in enumerate(self.samples) if "system" in sample}
        if with_system and with_system == {*range(len(self.samples))} - {*seen}:  # some templates have none
            raise SkippedError("the framework drops the samples that have a system prompt")
        return {"distinct": len(set(seen)), "total": len(seen), "same_order": beginnings[0] == beginnings[1]}

    def count_wrong_labels(self, run: RecordedRun) -> dict[str, Any]:
        """How many of the sequences of the first epoch have each fault."""
        counts: collections.Counter[str] = collections.Counter()
        seen = self.list_samples(run.read_batches(epoch=1))
        unseen = [sample for number, sample in enumerate(self.samples) if number not in seen]
        counts["dropped"] = int(len(unseen) == 1 and "beginning" in unseen[0])
        for _, batch in run.read_batches(epoch=1):
            sequences = split_sequences(batch)
            if any(MASK_MARKER in self._decode(sequence.ids) for sequence in sequences):
                continue
            for at, sequence in enumerate(sequences):
                is_rejected = self.spec["has_pairs"] and 2 * at >= len(sequences)
                counts["orphan"] += bool(sequence.targets.sum() > 20 and not self._find_samples(sequence))
                counts["joined"] += len(self._find_samples(sequence)) > 1
                for number in self._find_samples(sequence):
                    sample = self.samples[number]
                    answer = sample["rejected" if is_rejected else "answer"]
                    counts["not cut"] += "beginning" in sample and answer in self._decode(sequence.ids)
                    fault = self._find_label_fault(
                        sequence, sample["prompt"], sample.get("beginning", answer)
                    )
                    counts.update(["total", fault or self._find_part_fault(sequence, sample)])
        return dict(counts)

    def _find_label_fault(self, sequence: TokenSequence, prompt: str, answer: str) -> str:
        text, targets = self._decode(sequence.ids), sequence.targets
        asked = text.index(prompt)
        answered = text.find(answer, asked + len(prompt))
        end = answered + len(answer)
        trains_prompt = self.spec["masks_prompt"] and targets[asked + 1 : asked + len(prompt)].any()
        if self.spec["generates"] and answered < 0:
            return "prompt" if trains_prompt else ""
        if answered < 0:
            return "cut"
        if not targets[answered:end].all():
            return "answer"
        if trains_prompt:
            return "prompt"
        return "end" if self.spec["trains_end"] and not targets[end : end + 2].any() else ""

    def _find_part_fault(self, sequence: TokenSequence, sample: dict[str, str]) -> str:
        """Checks the parts of a conversation other than its last question and answer."""
        text, history = self._decode(sequence.ids), bool(self.spec["trains_history"])
        trained = {"system": False, "reply": history, "question": False, "reasoning": True, "result": False}
        trained["call"] = True
        for part in (each for each in trained if each in sample):
            if sample[part] not in text:  # a limit on the prompt's length cuts the question first
                return "right" if part == "question" else f"lost {part}"
            is_promised = self.spec["masks_prompt"] and (history or part != "call")
            if is_promised and bool(sequence.targets[text.find(sample[part]) + 1]) != trained[part]:
                return "history" if part in ("question", "reply") else f"wrong {part}"
        return "right"

    def compare_template(self, run: RecordedRun) -> dict[str, str]:
        """The first conversation of one turn that reached the model as another text than its template gives."""
        rows, result = read_samples(), {}
        for sequence in (each for _, batch in run.read_batches(1) for each in split_sequences(batch)):
            for number in self._find_samples(sequence):
                asked = rows[number].get("prompt") or rows[number].get("messages", [])[:-1]
                if isinstance(asked, list) and asked and "question" not in self.samples[number]:
                    result = self._compare_text(sequence, asked, self.samples[number])
                    if result["found"] != result["expected"]:
                        return result
        return result

    def _compare_text(
        self, sequence: TokenSequence, asked: list[Any], sample: dict[str, str]
    ) -> dict[str, str]:
        """An answer may follow the prompt for generation, or stand where a whole conversation has it."""
        text = self.tokenizer.decode(sequence.ids, clean_up_tokenization_spaces=False)
        prompt = render(self.tokenizer, asked)
        whole = render(self.tokenizer, [*asked, {"role": "assistant", "content": sample["answer"]}])
        end = self.tokenizer.eos_token
        if self.spec["variant"] == "sft" and text.count(end) > max(whole.count(end), 1):
            return {"found": text, "expected": whole}
        if self.spec["generates"]:
            return {"found": text[: len(prompt)], "expected": prompt}
        after = text.index(sample["prompt"]) + len(sample["prompt"])
        starts = [text.find(sample[side][:100], after) for side in ("answer", "rejected")]
        if max(starts) < 0:  # the check of the labels reports a cut answer
            return {"found": "", "expected": ""}
        found, before = text[: min(at for at in starts if at >= 0)], whole.rpartition(sample["answer"])[0]
        return {"found": found, "expected": prompt if found == prompt else before}

    def compare_groups(self, run: RecordedRun) -> dict[str, Any]:
        """Computes the rewards and advantages of GRPO again, from the completions that were trained."""
        arguments, lengths = run.arguments, []
        groups = collections.defaultdict(list)
        for _, batch in run.read_batches(epoch=1):
            for row, sequence in enumerate(split_sequences(batch)):
                ids = trained = sequence.ids[sequence.targets]
                if "completion_ids" in batch:
                    ids = batch["completion_ids"][row]
                    lengths.append((len(trained), self._count_trained(ids.tolist(), arguments)))
                text, prompt = self._decode(ids), self._decode(sequence.ids[~sequence.targets])
                rewards = [reward([text], prompts=[prompt])[0] or 0.0 for reward in REWARDS]
                advantage = float(max(batch["advantages"][row].flatten(), key=abs))
                if len(trained) or "completion_ids" in batch:
                    groups[self._find_samples(sequence)[0]].append((text.rstrip("|"), advantage, *rewards))
        size = arguments["num_generations"]
        whole = [group for group in groups.values() if len(group) % size == 0]
        compared = whole
        if has_kl_reward(arguments):  # that part of the reward is zero only before the first update
            first = self.list_samples(run.read_batches(1))
            compared = [group for sample, group in groups.items() if sample in first and group in whole]
        last = run.read_batches(self.spec["steps"]["constant"]) if run.logs[0].get("is_constant") else []
        # The last micro-batch of each rank: earlier ones can be left over from the step before.
        constant = [
            batch["advantages"].flatten() for batch in dict(last).values() if not has_kl_reward(arguments)
        ]
        return {
            "constant_advantage": float(torch.cat([torch.zeros(1), *constant]).abs().max()),
            "groups": len(groups),
            "whole": len(whole),
            "repeating": sum(2 * len({row[0] for row in group}) <= size for group in whole),
            "wrong_advantages": sum(_has_wrong_advantages(group, size, arguments) for group in compared),
            "wrong_masks": [pair for pair in lengths if pair[0] != pair[1]],
        }

    def _count_trained(self, completion: list[int], arguments: dict[str, Any]) -> int:
        if ends := [at for at, token in enumerate(completion) if token in self.spec["ends"]]:
            return ends[0] + 1
        generated = completion[: arguments.get("max_completion_length")]  # trl can pad beyond the limit
        return 0 if arguments.get("mask_truncated_completions") else len(generated)


def _has_wrong_advantages(group: list[tuple[Any, ...]], size: int, arguments: dict[str, Any]) -> bool:
    table, scaling = torch.tensor([row[1:] for row in group]), arguments.get("scale_rewards", True)
    actual, rewards = table[:, 0], table[:, 1:] - table[:, 1:].mean(0)
    if scaling == "gdpo" or arguments.get("multi_objective_aggregation") == "normalize_then_sum":
        rewards, scaling = rewards / (rewards.std(0) + 1e-4), "batch"
    centred = rewards @ torch.tensor(arguments.get("reward_weights") or [1] * len(REWARDS)).float()
    if "rloo" in (arguments["loss_type"], arguments.get("advantage_estimator")):
        centred = centred * size / (size - 1)  # the mean leaves out the completion's own reward
    if arguments["loss_type"] == "rloo":
        scaling = "batch" if arguments.get("normalize_advantages") else "none"
    deviation = centred.square().mean().sqrt()
    if scaling in (True, "group", None):  # with or without Bessel's correction
        divisors = [deviation + 1e-4, deviation * (size / (size - 1)) ** 0.5 + 1e-4]
    elif scaling in (False, "none"):
        divisors = [1]
    else:  # a deviation of the whole batch
        divisors = [(centred.norm() + 1e-9) / (actual.norm() + 1e-9)]
    noise = 0.1 if has_kl_reward(arguments) else 0.02
    return not any(torch.allclose(actual, centred / each, rtol=0.02, atol=noise) for each in divisors)
