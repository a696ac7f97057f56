"""A tiny tokenizer and model for the trials, made without a download."""

import tempfile

import torch

TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message['content'] }} {{ eos_token }} {% endfor %}"


def make_tokenizer(pad_token="<pad>", adds_bos=False):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijkl"]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token=pad_token,
        chat_template=TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def make_model():
    """The same random Llama every time. It is saved, because some trainers load it again by name."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    folder = tempfile.mkdtemp(dir=".")
    LlamaForCausalLM(LlamaConfig(vocab_size=16, pad_token_id=0, **sizes)).save_pretrained(folder)
    return LlamaForCausalLM.from_pretrained(folder)


def make_arguments(kind, **settings):
    """One step of plain SGD with a learning rate of 1, so that the update equals the gradient."""
    plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 1e9, "lr_scheduler_type": "constant"}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    return kind(output_dir="output", **{"max_steps": 1, **plain, **quiet, **settings})


def make_rows(count, length=4):
    return [{"input_ids": [4 + n % 8] * length, "labels": [4 + n % 8] * length} for n in range(count)]


def make_trainer(rows, model=None, **settings):
    from transformers import Trainer, TrainingArguments

    return Trainer(model or make_model(), make_arguments(TrainingArguments, **settings), train_dataset=rows)


def measure_update(trainer):
    """How far training moves the output layer."""
    weight = trainer.model.lm_head.weight
    before = weight.detach().clone()
    trainer.train()
    return (weight.detach() - before).norm().item()


def compare_accumulation(make):
    """The update from four micro-batches of one, divided by the update from one batch of four."""
    split = measure_update(make(per_device_train_batch_size=1, gradient_accumulation_steps=4))
    return split / measure_update(make(per_device_train_batch_size=4))


def make_trl_trainer(method, rows, tokenizer=None, model=None, extra=None, **settings):
    import trl
    from datasets import Dataset

    return getattr(trl, f"{method}Trainer")(
        model=model or make_model(),
        args=make_arguments(getattr(trl, f"{method}Config"), **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer or make_tokenizer(),
        **extra or {},
    )


def first_batch(trainer):
    return next(iter(trainer.get_train_dataloader()))


def make_grpo_trainer(rewards=(0.0, 1.0), prompts=("a",), model=None, **settings):
    """One group of two completions for each prompt, which get these rewards."""
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    extra = {"reward_funcs": lambda completions, **_: list(rewards) * (len(completions) // 2)}
    rows = [{"prompt": prompt} for prompt in prompts]
    return make_trl_trainer("GRPO", rows, model=model, extra=extra, **sizes | settings)


def make_qwen35():
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    sizes = {"hidden_size": 16, "intermediate_size": 16}
    text = {"vocab_size": 16, "num_hidden_layers": 1, "layer_types": ["full_attention"], **sizes}
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, **sizes}
    return Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision))
