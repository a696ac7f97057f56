"""Builds the tiny tokenizer, with the special tokens and the chat template of the job's own if it can."""

from __future__ import annotations

import os
from typing import Any

import tokenizers
import transformers

from ..reporter import Reporter

END, PAD, IMAGE = "<|im_end|>", "<|endoftext|>", "<|image_pad|>"
IMAGE_START, IMAGE_END = "<|vision_start|>", "<|vision_end|>"
IMAGE_MARKS = [IMAGE, IMAGE_START, IMAGE_END, "<|video_pad|>"]
_SPECIAL = [PAD, "<|im_start|>", END, *IMAGE_MARKS]
_CONTENT = (
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>"
)
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m['role'] + '\n' }}{% if m['role'] == 'assistant' %}"
    f"{{% generation %}}{_CONTENT}{{% endgeneration %}}{{% else %}}{_CONTENT}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"
)
MASK_MARKER = "~"  # every label of the micro-batch that contains it is masked
_MAX_VOCABULARY = 288  # the tiny model's other ids stand for tokens that the data never has
_MAX_TEMPLATE = 380  # tokens around the texts of a conversation
_TURNS = [("system", "Aa"), ("user", "Bb"), ("assistant", "Cc"), ("user", "Dd"), ("assistant", "Ee")]
_TEXT = "The cat's 12 lives,\nand one more."


def build_tokenizer(reporter: Reporter, spec: dict[str, Any]) -> Any:
    """Also sets `ends` in the spec: the ids that end a completion. The last is the one that a model would write."""
    tokenizer, ends = _assemble([], eos_token=END, pad_token=PAD, chat_template=CHAT), [END]
    if spec["copies_tokenizer"]:
        try:
            tokenizer, ends = _copy(_load(spec["real_folder"]), spec)
        except Exception as error:  # the template may refuse the trial's conversations
            reporter.send_data(tokenizer_error=f"{type(error).__name__}: {error}"[:200])
    spec["ends"] = tokenizer.convert_tokens_to_ids(ends)
    return tokenizer


def _load(folder: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _assemble(added: list[str], start: str | None = None, **options: Any) -> Any:
    """One token for each byte. `start` is put before every text."""
    special = list(dict.fromkeys(_SPECIAL + added))
    names = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + special
    if len(names) > _MAX_VOCABULARY:
        raise ValueError("it has too many special tokens")
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({name: at for at, name in enumerate(names)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(special)
    if start:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single=[start, "$A"], pair=[start, "$A", "$B"], special_tokens=[(start, names.index(start))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_input_names=["input_ids", "attention_mask"], **options
    )


def _copy(real: Any, spec: dict[str, Any]) -> tuple[Any, list[str]]:
    messages = [{"role": role, "content": text} for role, text in _TURNS]
    whole = asked = ""
    if any(isinstance(column, list) for column in spec["row"].values()):
        whole, asked = render(real, messages), render(real, messages[:2])
        if MASK_MARKER in whole + asked or not all(text in whole for _, text in _TURNS):
            raise ValueError("its template changes the trial's conversations")
    used = [name for name in real.get_added_vocab() if name in whole + asked and len(name.strip()) > 1]
    start, end = real.bos_token, real.eos_token
    pad = real.pad_token or end  # as trl's scripts do
    pad = PAD if pad == start else pad  # the recorder takes leading pad tokens for padding
    tiny = _assemble(
        sorted({*used, end, pad, start or end}),
        start if real("a")["input_ids"][0] == real.bos_token_id else None,
        bos_token=start,
        eos_token=end,
        pad_token=pad,
        chat_template=real.chat_template,
    )
    if len(tiny(whole)["input_ids"]) > _MAX_TEMPLATE:
        raise ValueError("its template is too long for the trial")
    after = whole.rpartition(_TURNS[-1][1])[2]
    stops = real.convert_ids_to_tokens(spec["real_ends"])
    return tiny, [end, *(name for name in stops if name != end and name in used and after.startswith(name))]


def render(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    asks = messages[-1]["role"] == "user"
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asks))


def compare_encoding(folder: str) -> dict[str, str]:
    """What a text means after transformers has encoded it, and after the model's tokenizer.json has."""
    if not os.path.exists(path := os.path.join(folder, "tokenizer.json")):
        return {}
    plain = tokenizers.Tokenizer.from_file(path)
    found = _load(folder)(_TEXT, add_special_tokens=False)["input_ids"]
    expected = plain.encode(_TEXT, add_special_tokens=False).ids
    return {"found": plain.decode(found).strip(), "expected": plain.decode(expected).strip()}
