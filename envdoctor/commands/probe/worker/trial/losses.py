"""The reference losses of each method in plain torch, on one sequence at a time and without padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..reporter import SkippedError

_MAX_DIVERGENCE = 5  # frameworks clamp the KL term at different points above this
_UNDESIRABLE = 0  # the token of UNDESIRABLE_MARKER, which is the first of the vocabulary


class TokenSequence(NamedTuple):
    ids: Any
    targets: Any  # true for each token that is predicted
    inputs: dict[str, Any]  # its image, as arguments of the model


class Loss(NamedTuple):
    """The loss of one micro-batch, before it is divided."""

    total: Any
    size: int  # of the tokens or sequences that it adds up
    weightings: tuple[str, ...]  # the correct ways to average it, or none if it cannot be compared


Score = Callable[..., Any]  # the log-probabilities of a sequence's targets; `initial=True` before training


def split_sequences(batch: dict[str, Any], image_token: int | None = None) -> list[TokenSequence]:
    """Removes padding, splits packed rows where the positions start again, and gives each sequence its image."""
    sequences = _split_text(batch)
    if image_token and "image_grid_thw" in batch:
        grids = batch["image_grid_thw"]
        pixels = batch["pixel_values"].float().flatten(0, -2).split(grids.prod(1).tolist())
        for at, sequence in enumerate(each for each in sequences if (each.ids == image_token).any()):
            sequence.inputs.update(pixel_values=pixels[at], image_grid_thw=grids[at][None])
    return sequences


def _split_text(batch: dict[str, Any]) -> list[TokenSequence]:
    if "prompt_ids" in batch:
        return _join(
            batch["prompt_ids"], batch["prompt_mask"], batch["completion_ids"], batch["completion_mask"]
        )
    if "prompt_input_ids" in batch and "chosen_input_ids" in batch and "chosen_labels" not in batch:
        prompt = batch["prompt_input_ids"], batch["prompt_attention_mask"]
        sides = [
            (batch[f"{side}_input_ids"], batch[f"{side}_attention_mask"]) for side in ("chosen", "rejected")
        ]
        return _join(*prompt, *sides[0]) + _join(*prompt, *sides[1])
    parts = [
        {name.partition("_")[2]: value for name, value in batch.items() if name.startswith(side)}
        for side in ("chosen", "rejected", "completion")
        if f"{side}_labels" in batch
    ]
    return [sequence for part in parts or [batch] for sequence in _split_rows(part)]


def _split_rows(batch: dict[str, Any]) -> list[TokenSequence]:
    if "input_ids" not in batch:
        raise SkippedError("this release makes its micro-batches where the trial cannot record them")
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    kept = mask != 0 if mask is not None and mask.shape == ids.shape else torch.ones_like(ids).bool()
    positions = batch.get("text_position_ids", batch.get("position_ids"))
    sequences = []
    for row, targets in enumerate(_find_targets(batch)):
        columns = kept[row].nonzero()[:, 0]
        starts = (
            [] if positions is None else (positions.reshape(-1, *ids.shape)[0, row, columns] == 0).nonzero()
        )
        for part in columns.tensor_split([int(start) for start in starts if start > 0]):
            if len(part) > 1:
                sequences.append(TokenSequence(ids[row, part], targets[part], {}))
    return sequences


def _find_targets(batch: dict[str, Any]) -> Any:
    ids = batch["input_ids"]
    if "completion_mask" in batch:  # it covers the last columns
        mask = batch["completion_mask"].bool()
        return torch.cat([mask.new_zeros(len(ids), ids.shape[1] - mask.shape[1]), mask], 1)
    if not {"labels", "shift_labels"} & {*batch}:  # a reward model reads every token
        return torch.ones_like(ids).bool()
    if "prompts" in batch and ids[:, : batch["prompts"].shape[1]].equal(batch["prompts"]):
        return (batch["labels"] != -100) & (torch.arange(ids.shape[1]) >= batch["prompts"].shape[1])  # in GKD
    return (batch["labels"] if "labels" in batch else batch["shift_labels"].roll(1, 1)) != -100


def _join(prompts: Any, prompt_masks: Any, answers: Any, answer_masks: Any) -> list[TokenSequence]:
    sequences = []
    for row in range(len(prompts)):
        prompt, answer = prompts[row][prompt_masks[row] != 0], answers[row][answer_masks[row] != 0]
        ids = torch.cat([prompt, answer])
        sequences.append(TokenSequence(ids, torch.arange(len(ids)) >= len(prompt), {}))
    return sequences


def compute_sft(sequences: list[TokenSequence], batch: Any, score: Score, arguments: dict[str, Any]) -> Loss:
    logps = torch.cat([score(sequence) for sequence in sequences])
    if (
        arguments.get("loss_type") == "dft"
        or arguments.get("enable_dft_loss")
        or arguments.get("use_dft_loss")
    ):
        logps = logps * logps.detach().exp()
    if "loss_scale" in batch:  # ms-swift's weight for each token
        logps = logps * batch["loss_scale"].view(batch["labels"].shape)[batch["labels"] != -100]
    if arguments.get("label_smoothing_factor"):  # Trainer means to average each micro-batch on its own
        return Loss(-logps.sum(), len(logps), ("job", "rank", "micro-batch"))
    across_ranks = arguments.get("average_tokens_across_devices")
    return Loss(-logps.sum(), len(logps), ("job",) if across_ranks else ("job", "rank"))


_log_sigmoid = torch.nn.functional.logsigmoid
# From beta times the log-ratios of the chosen and the rejected answer, and the label smoothing.
_PAIR_LOSSES: dict[str, Callable[[Any, Any, float], Any]] = {
    "sigmoid": lambda good, bad, _: -_log_sigmoid(good - bad),
    "hinge": lambda good, bad, _: (1 - good + bad).relu(),
    "robust": lambda good, bad, e: (
        (e * _log_sigmoid(bad - good) - (1 - e) * _log_sigmoid(good - bad)) / (1 - 2 * e)
    ),
    "nca_pair": lambda good, bad, _: -_log_sigmoid(good) - (_log_sigmoid(-good) + _log_sigmoid(-bad)) / 2,
    "apo_zero": lambda good, bad, _: (-good).sigmoid() + bad.sigmoid(),
    "apo_down": lambda good, bad, _: good.sigmoid() + (bad - good).sigmoid(),
}


def compute_dpo(sequences: list[TokenSequence], batch: Any, score: Score, arguments: dict[str, Any]) -> Loss:
    logps, beta = [score(sequence) for sequence in sequences], arguments["beta"]
    ratios = torch.stack([each.sum() for each in logps])
    if arguments["variant"] == "dpo":  # the related methods have no reference model
        ratios = ratios - torch.stack([score(each, initial=True).sum() for each in sequences])
    if arguments.get("f_divergence_type") == "js_divergence":
        ratios = _log_sigmoid(ratios)
    pairs, kinds, smoothing = len(logps) // 2, arguments["loss_type"], arguments.get("label_smoothing") or 0
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if smoothing and "sigmoid" in kinds:
        raise SkippedError("releases differ in whether label_smoothing applies to the sigmoid loss")
    if arguments.get("f_divergence_type") == "js_divergence" and kinds != ["sigmoid"]:
        raise SkippedError("releases differ in which losses f_divergence_type applies to")
    likelihood = -pairs * torch.cat(logps[:pairs]).mean()
    if arguments["fits_prompt"]:
        whole = [each._replace(targets=torch.ones_like(each.targets)) for each in sequences[:pairs]]
        likelihood = -pairs * torch.cat([score(each) for each in whole]).mean()
    chosen, rejected = torch.stack([each.mean() for each in logps]).chunk(2)
    total = (arguments.get("rpo_alpha") or arguments.get("cpo_alpha") or 0) * likelihood
    total = total - (arguments.get("ftx_gamma") or 0) * chosen.sum()
    for kind, weight in zip(kinds, arguments.get("loss_weights") or [1] * len(kinds), strict=True):
        good, bad = (ratios / torch.tensor([len(each) for each in logps])).chunk(2)  # means over tokens
        if kind == "ipo":
            total += weight * (good - bad - 1 / (2 * beta)).square().sum()
        elif kind == "sigmoid_norm":
            total -= weight * _log_sigmoid(beta * (good - bad)).sum()
        elif kind == "simpo":
            total -= weight * _log_sigmoid(beta * (chosen - rejected) - arguments["simpo_gamma"]).sum()
        elif kind == "orpo":
            odds = chosen.exp().logit() - rejected.exp().logit()
            fit = -likelihood if arguments["variant"] == "orpo" else chosen.sum()  # by token, or by answer
            total -= weight * (fit + beta * _log_sigmoid(odds).sum())
        elif kind == "sft":
            total += weight * likelihood
        else:
            good, bad = (beta * ratios).chunk(2)
            total += weight * _PAIR_LOSSES[kind](good, bad, smoothing).sum()
    return Loss(total, pairs, ("job",))


def compute_kto(sequences: list[TokenSequence], batch: Any, score: Score, arguments: dict[str, Any]) -> Loss:
    """Frameworks estimate the KL term in different ways. It is zero in the first step, so only that is compared."""
    losses = []
    for sequence in sequences:
        ratio = arguments["beta"] * (score(sequence).sum() - score(sequence, initial=True).sum())
        side, sign = ("undesirable", 1) if (sequence.ids == _UNDESIRABLE).any() else ("desirable", -1)
        losses.append(arguments[f"{side}_weight"] * (sign * ratio).sigmoid())
    if arguments.get("ftx_gamma"):
        raise SkippedError("the reference has no loss for KTO with an SFT term")
    return Loss(sum(losses), len(losses), ("job",) if arguments.get("is_first_step") else ())


def compute_reward(sequences: list[TokenSequence], _: Any, score: Score, arguments: dict[str, Any]) -> Loss:
    good, bad = torch.cat([score(sequence) for sequence in sequences]).chunk(2)
    centring = (arguments.get("center_rewards_coefficient") or 0) * (good + bad).square()
    return Loss((centring - _log_sigmoid(good - bad)).sum(), len(good), ("job",))


def compute_gkd(sequences: list[TokenSequence], _: Any, score: Score, arguments: dict[str, Any]) -> Loss:
    """The generalised Jensen-Shannon divergence. Releases average it in different ways on purpose."""
    student, teacher = (
        torch.cat([score(each, initial=side) for each in sequences]) for side in (False, True)
    )
    if (beta := arguments["beta"]) in (0, 1):
        total = _diverge(student, teacher) if beta else _diverge(teacher, student)
    else:
        mixture = (beta * teacher.exp() + (1 - beta) * student.exp()).log()
        total = beta * _diverge(teacher, mixture) + (1 - beta) * _diverge(student, mixture)
    return Loss(total, len(student), ("job", "rank", "micro-batch"))


def _diverge(logps: Any, others: Any) -> Any:
    return (logps.exp() * (logps - others)).sum()


def has_kl_reward(arguments: dict[str, Any]) -> bool:
    """Whether the KL term is a part of the reward, and not of the loss."""
    return bool(arguments["beta"] and (arguments.get("kl_in_reward") or arguments["loss_type"] == "rloo"))


def _compute_policy_loss(logps: Any, old: Any, advantage: Any, arguments: dict[str, Any]) -> Any:
    change, kind, low = logps - old, arguments["loss_type"], arguments.get("epsilon", 0.2)
    high = arguments.get("epsilon_high") or low
    if arguments.get("importance_sampling_level") == "sequence":
        change = change.mean().expand_as(logps)
    ratio = (change.sum(0, keepdim=True) if kind == "rloo" else change).exp()
    if kind == "vespo":
        side = "pos" if advantage > 0 else "neg"
        whole = change.detach().sum().clamp(-20, 20)
        weight = arguments[f"vespo_k_{side}"] * whole + arguments[f"vespo_lambda_{side}"] * (1 - whole.exp())
        return -weight.exp() * advantage * logps
    if kind == "cispo":  # here, epsilon_high is the bound itself, and epsilon cannot stand in for it
        return -ratio.detach().clamp(max=arguments.get("epsilon_high") or 1 + low) * advantage * logps
    if kind == "sapo":
        side = "pos" if advantage > 0 else "neg"
        temperature = arguments.get(f"sapo_temperature_{side}") or arguments[f"tau_{side}"]
        return -(temperature * (ratio - 1)).sigmoid() * 4 / temperature * advantage
    unclipped = ratio.clamp(max=arguments.get("delta") or torch.inf) * advantage
    return -torch.minimum(unclipped, ratio.clamp(1 - low, 1 + high) * advantage)


def compute_grpo(sequences: list[TokenSequence], batch: Any, score: Score, arguments: dict[str, Any]) -> Loss:
    steps = arguments["gradient_accumulation_steps"]
    reuses = steps % ((arguments.get("steps_per_generation") or steps) * arguments.get("num_iterations", 1))
    reuses = reuses or (arguments.get("sequence_parallel_size", 1) > 1 and "old_per_token_logps" in batch)
    reuses = reuses and not arguments["is_first_step"]  # then the old weights are the current ones
    if reuses and "old_per_token_logps" not in batch:
        return Loss(torch.zeros(()), 0, ())
    losses, is_far = [], False
    for row, sequence in enumerate(sequences):
        logps = score(sequence)
        old = (
            batch["old_per_token_logps"][row][batch["completion_mask"][row] != 0]
            if reuses
            else logps.detach()
        )
        advantage = max(batch["advantages"][row].flatten(), key=abs)  # some repeat it for each token
        loss = _compute_policy_loss(logps, old, advantage, arguments)
        if "importance_sampling_ratio" in batch:
            loss = loss * batch["importance_sampling_ratio"][row].flatten()[: len(logps)]
        if arguments["beta"] and not has_kl_reward(arguments):
            gap = score(sequence, initial=True) - logps
            divergence = gap.exp() - gap - 1
            if arguments.get("use_bias_correction_kl"):
                divergence = divergence * (logps - old).exp()
            is_far = is_far or bool((divergence > _MAX_DIVERGENCE).any())
            loss = loss + arguments["beta"] * divergence
        losses.append(loss)
    tokens, kind = torch.cat(losses), arguments["loss_type"]
    if not kind:
        raise SkippedError("the reference does not know how this release averages its loss")
    if is_far or (kind == "vespo" and "importance_sampling_ratio" in batch):
        return Loss(tokens.sum(), len(tokens), ())
    if kind in ("grpo", "sapo", "rloo"):
        return Loss(sum(loss.sum() / max(len(loss), 1) for loss in losses), len(losses), ("job",))
    if kind == "luspo":
        return Loss(tokens.sum(), len(losses), ("job",))
    if kind == "dr_grpo":
        return Loss(tokens.sum() / arguments["max_completion_length"], len(losses), ("job",))
    return Loss(tokens.sum(), len(tokens), ("micro-batch",) if kind == "bnpo" else ("job",))


LOSSES = {
    "sft": compute_sft,
    "dpo": compute_dpo,
    "grpo": compute_grpo,
    "kto": compute_kto,
    "gkd": compute_gkd,
    "reward": compute_reward,
}
