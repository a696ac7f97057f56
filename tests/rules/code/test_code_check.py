"""The user's code against real releases. In each snippet, `# error`, `# warning` or `# note` marks a finding."""

import json
import re
from textwrap import dedent

import pytest

import envdoctor
from envdoctor.api import check_paths
from envdoctor.model.facts import Facts

OLD = "trl==0.9.6\ntransformers==4.44.2\nvllm==0.5.5\naccelerate==0.33.0\ntorch==2.4.0\n"
NEW = "trl==1.10.0\ntransformers==5.6.2\nvllm==0.19.1\naccelerate==1.13.0\ntorch==2.10.0\npeft==0.19.1\n"
NEW += "deepspeed==0.18.9\nhuggingface-hub==1.12.0\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()

    def run(files, pins=NEW, paths=(".",)):
        for name, text in {"requirements.txt": pins, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(dedent(text))
        findings = envdoctor.check(*paths, python_version="3.11").findings
        findings = [each for each in findings if each.rule != "code-not-installed"]
        return [each for each in findings if each.rule.startswith(("code-", "launch-option"))]

    return run


def assert_marked(check, files, pins=NEW):
    files = {"train.py": files} if isinstance(files, str) else files
    expected = {
        (name, number, mark[1])
        for name, text in files.items()
        for number, line in enumerate(text.split("\n"), 1)
        if (mark := re.search(r"# (error|warning|note)$", line))
    }
    findings = check(files, pins)
    assert {(at.path, at.line, each.severity) for each in findings for at in each.locations} == expected


SNIPPETS = {
    "imports": """
        import transformers.deepspeed  # error
        from transformers import AutoModelForCausalLM, Qwen3ForCausalLM, LlamaTokenizerFast
        from transformers import (
            Trainer,
            AutoModelForVision2Seq,  # error
        )
        from transformers.models.llama.modeling_llama import Cache, LlamaSdpaAttention  # error
        from trl.trainer.utils import pad
        from vllm.worker.worker import Worker  # error
        from transformers import NoSuchName  # error
        """,
    "names for other platforms": """
        from transformers.trainer_pt_utils import smp_forward_only  # error
        from transformers.utils import is_sagemaker_mp_enabled
        if is_sagemaker_mp_enabled():
            from transformers.trainer_pt_utils import smp_forward_backward
        def step():
            smp_forward_backward()
        step()
        """,
    "names and modules that transformers makes": """
        from transformers import BartTokenizer, CLIPImageProcessorFast, FNetTokenizerFast, Qwen2TokenizerFast
        from transformers import LLaMATokenizer  # error
        from transformers.models.llama import LlamaTokenizerFast
        from transformers.tokenization_utils import PreTrainedTokenizer
        from transformers.tokenization_utils import BatchEncoding  # error
        from transformers.models.clip.image_processing_clip_fast import CLIPImageProcessorFast
        from transformers.models.llama.tokenization_llama_fast import LlamaTokenizerFast  # error
        """,
    "methods of models": """
        from transformers import LlamaForCausalLM, LlamaModel
        LlamaForCausalLM.from_config(None)  # error
        LlamaForCausalLM.from_pretrained("m"), LlamaForCausalLM.state_dict(None), LlamaModel.forward(None)
        LlamaModel.set_by_another_package
        LlamaModel._prepare_decoder_attention_mask  # error
        class Mine(LlamaModel):
            def forward(self, x):
                self.norm(x), self.register_buffer("a", x), self.defined_by_a_subclass()
                self._update_causal_mask(x)  # error
        Mine(None).forward(0)
        """,
    "functions of the hub": """
        from huggingface_hub import list_models, snapshot_download
        list_models(limit=1, token=None)
        list_models(library="peft")  # error
        snapshot_download("m", local_dir_use_symlinks=False, resume_download=True)
        snapshot_download("m", use_auth_token=True)  # error
        """,
    "attributes": """
        import torch
        import transformers as tf
        from transformers import utils
        tf.AdamW([])  # error
        tf.trainer_utils.set_seed(1)
        utils.is_torch_tpu_available()  # error
        getattr(tf, "TRANSFORMERS_CACHE", None)
        torch.float8_e4m3fn, torch.ops.aten.add, torch._C._anything, torch.cuda.FloatTensor
        torch.optim.lr_scheduler.SAVE_STATE_WARNING  # error
        """,
    "keywords": """
        from transformers import Trainer as T, TrainingArguments
        from vllm import LLM, SamplingParams
        Arguments = TrainingArguments
        T(
            model=None,
            tokenizer=None,  # error
        )
        Arguments("o", evaluation_strategy="no")  # error
        Arguments("o", eval_strategy="no")
        SamplingParams(guided_decoding=None)  # error
        llm = LLM("m", max_model_len=8)
        llm.generate(prompt_token_ids=[])  # error
        """,
    "dictionaries": """
        from transformers import TrainingArguments
        first = {"overwrite_output_dir": True}  # error
        TrainingArguments(**first)
        second = dict(evaluation_strategy="no")
        second.pop("evaluation_strategy")
        TrainingArguments(**second)
        third = {}
        if input():
            third["save_safetensors"] = True  # warning
        TrainingArguments(**third)
        """,
    "subclasses": """
        from dataclasses import dataclass
        from transformers import Trainer, TrainingArguments
        @dataclass
        class Mine(TrainingArguments):
            extra: int = 1
        Mine(extra=2, seed=1)
        Mine(evaluation_strategy="no")  # error
        class Forwarding(Trainer):
            def __init__(self, own=None, **kwargs):
                super().__init__(**kwargs)
        Forwarding(own=1, model=None)
        Forwarding(tokenizer=None)  # error
        class Translating(Trainer):
            def __init__(self, tokenizer=None, **kwargs):
                super().__init__(processing_class=tokenizer, **kwargs)
        Translating(tokenizer=None)
        """,
    "overrides": """
        from transformers import Trainer
        class Old(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False): ...  # error
            def _get_train_sampler(self): ...  # error
            def log(self, logs): ...  # error
            def own_method(self, anything): ...
        class NeverEvaluated(Trainer):
            def compute_loss(self, model, inputs, num_items_in_batch): ...  # warning
        class New(Trainer):
            def compute_loss(self, model, inputs, **kwargs): ...
            def training_step(self, model, inputs, num_items_in_batch=None): ...
        """,
    "a trainer with its own loop": """
        from transformers import Trainer
        class Mine(Trainer):
            def train(self): ...
            def compute_loss(self, model, inputs): ...  # warning
        """,
    "names that other modules make": """
        from deepspeed.ops.op_builder import CPUAdamBuilder
        from vllm.envs import VLLM_HOST_IP
        from vllm.lora.request import LoRARequest
        class Request(LoRARequest):
            tensors: dict = None
        Request(lora_name="a", tensors={})
        """,
    "handlers": """
        import contextlib
        try:
            from trl import setup_chat_format
        except ImportError:
            setup_chat_format = None
        try:
            from transformers import AutoModelForImageTextToText as Model
        except ImportError:
            from transformers import AutoModelForVision2Seq as Model
        try:
            from trl.core import PPODecorators
        except ImportError:
            from trl.trainer.utils import ConstantLengthDataset  # error
        try:
            from transformers import AdamW  # error
        except ModuleNotFoundError:
            pass
        try:
            import transformers.deepspeed  # error
        except ImportError:
            raise SystemExit("no")
        with contextlib.suppress(ImportError):
            from trl import DataCollatorForCompletionOnlyLM
        """,
    "version tests": """
        from importlib.metadata import version as installed
        from typing import TYPE_CHECKING
        import transformers
        from packaging import version
        from trl.import_utils import is_vllm_available
        IS_OLD = version.parse(transformers.__version__) < version.parse("4.46")
        if TYPE_CHECKING:
            from trl import setup_chat_format
        if IS_OLD:
            from transformers import AdamW
        else:
            from transformers import AutoModelForVision2Seq  # error
        if hasattr(transformers, "TRANSFORMERS_CACHE"):
            print(transformers.TRANSFORMERS_CACHE)
        if is_vllm_available():
            from vllm.sampling_params import GuidedDecodingParams  # error
        def build():
            if version.parse(installed("transformers")) >= version.parse("5"):
                return transformers.Trainer(processing_class=None)
            return transformers.Trainer(tokenizer=None)
        key = {"evaluation_strategy": "no"} if IS_OLD else {"eval_strategy": "no"}
        transformers.TrainingArguments(**key)
        """,
    "flags set by a handler": """
        import transformers
        try:
            from transformers import AutoModelForImageTextToText
            IS_NEW = True
        except ImportError:
            IS_NEW = False
        if not IS_NEW:
            transformers.AutoModelForVision2Seq
        """,
    "uncertain": """
        import inspect, sys
        from transformers import Trainer, TrainingArguments
        if "tokenizer" in inspect.signature(Trainer.__init__).parameters:
            Trainer(tokenizer=None)  # note
        if sys.argv[1:]:
            TrainingArguments(evaluation_strategy="no")  # warning
        def for_old():
            TrainingArguments(overwrite_output_dir=True)  # warning
        if sys.argv[2:]:
            for_old()
        """,
    "refusals": """
        import sys
        from importlib.metadata import version
        from transformers.utils import check_min_version
        from transformers.utils.versions import require_version
        check_min_version("4.50.0.dev0")
        require_version("trl<1.0")  # error
        if sys.argv[1:] and version("peft") != "0.1":
            raise SystemExit
        assert version("vllm") in ("0.5.4", "0.6.3")  # error
        """,
    "patches": """
        import transformers
        transformers.AdamW = object
        from transformers import AdamW  # note
        """,
    "unsloth": """
        import unsloth
        from trl import SFTTrainer
        SFTTrainer(model=None, tokenizer=None)  # note
        """,
    "shadowed names": """
        from transformers import Trainer
        def build(Trainer):
            return Trainer(tokenizer=None)
        [Trainer(tokenizer=None) for Trainer in (dict,)]
        Trainer = dict
        Trainer(tokenizer=None)
        """,
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet(check, name):
    assert_marked(check, SNIPPETS[name])


@pytest.mark.parametrize("version", ["4.57.6", "5.6.2", "5.27.1"])
def test_the_old_paths_of_modules_still_work(check, version):
    code = """
        from transformers.tokenization_utils import PreTrainedTokenizer
        from transformers.tokenization_utils_fast import PreTrainedTokenizerFast
        from transformers.image_processing_utils_fast import BaseImageProcessorFast
        from transformers.models.clip.image_processing_clip_fast import CLIPImageProcessorFast
        """
    assert_marked(check, code, f"transformers=={version}")


def test_code_that_is_newer_than_the_stack(check):
    code = """
        import torch
        from transformers import Trainer
        from trl import GRPOTrainer  # error
        from transformers import AdamW
        torch.accelerator.is_available()  # error
        Trainer(processing_class=None)  # error
        class Mine(Trainer):
            def training_step(self, model, inputs, num_items_in_batch): ...  # error
        """
    assert_marked(check, code, OLD)


def test_severity_follows_what_an_entry_point_reaches(check):
    files = {
        "run.sh": "python -m app.main",
        "src/app/__init__.py": "",
        "src/app/main.py": """
            from .configs import Config
            from app import models
            Config(max_prompt_length=1)  # error
            models.load()
            if input():
                from . import extra
            """,
        "src/app/configs.py": """
            from dataclasses import dataclass
            import trl
            @dataclass
            class Config(trl.GRPOConfig):
                extra: int = 0
            """,
        "src/app/models.py": """
            import transformers
            def load():
                transformers.AdamW  # error
            def unrelated():
                return 1
            def never_called():
                transformers.TRANSFORMERS_CACHE  # warning
            """,
        "src/app/extra.py": "from trl import setup_chat_format  # warning",
        "tools/convert.py": "from trl import DataCollatorForCompletionOnlyLM  # warning",
    }
    assert_marked(check, files | {"run.sh": "torchrun --nproc_per_node 8 -m app.main"})


def test_a_readme_that_shows_how_to_train_makes_other_paths_notes(check):
    files = {
        "README.md": "```sh\npip install -r requirements.txt\ntorchrun --nproc_per_node 8 train.py\n```",
        "train.py": """
            from transformers import AdamW  # error
            if input():
                from transformers import AutoModelForVision2Seq  # note
            """,
    }
    assert_marked(check, files)


def test_faults_with_one_fix_keep_their_own_lines(check):
    code = """
        from trl import DPOConfig, SFTConfig
        DPOConfig(warmup_ratio=0.1)  # error
        SFTConfig(warmup_ratio=0.1)  # error
        """
    assert_marked(check, code, "trl==0.29.1\ntransformers==5.19.0")


def test_a_named_file_is_an_entry_point(check):
    (found,) = check({"tool.py": "from trl import setup_chat_format"}, paths=("requirements.txt", "tool.py"))
    assert found.severity == "error"


def test_a_vendored_copy_is_the_users_code(check):
    files = {
        "train.py": "from trl import setup_chat_format",
        "trl/__init__.py": "from transformers import AdamW  # error\nsetup_chat_format = 1",
    }
    assert_marked(check, files)


def test_a_notebook(check, tmp_path):
    cells = [
        ["x = !ls\n"],
        ["%load_ext autoreload\n", "from trl import SFTTrainer\n"],
        ["SFTTrainer(0, tokenizer=1).train()"],
    ]
    text = json.dumps({"cells": [{"cell_type": "code", "source": each} for each in cells]}, indent=1)
    (found,) = check({"demo.ipynb": text})
    assert found.severity == "error"
    assert "tokenizer=1" in text.split("\n")[found.locations[0].line - 1]


PARSED = """
    from dataclasses import dataclass
    from trl import GRPOConfig, TrlParser
    @dataclass
    class Own:
        dataset: str = ""
    TrlParser((Own, GRPOConfig)).parse_args_and_config(%s)
    """


def test_flags_and_recipe_keys_that_reach_a_parser(check):
    files = {
        "train.py": PARSED % "",
        "grpo.yaml": "dataset: a\nenv:\n  A: b\nmax_prompt_length: 1  # error\nbeta: 0.1",
        "run.sh": "python train.py --config grpo.yaml --num_gen 4 --no_remove_unused_columns \\\n"
        "  --dataset b --overwrite-output-dir  # error",
    }
    assert_marked(check, files)


def test_flags_reach_the_parser_of_the_function_that_a_script_starts(check):
    files = {
        "start.py": "from lib import train\nif __name__ == '__main__':\n    train()",
        "lib.py": """
            import transformers
            def train():
                parser = transformers.HfArgumentParser(transformers.TrainingArguments)
                parser.parse_args_into_dataclasses()
            """,
        "run.sh": "deepspeed start.py --seed 1 --evaluation_strategy no  # error",
    }
    assert_marked(check, files)


def test_a_parser_that_allows_unknown_names(check):
    assert (
        check({"train.py": PARSED % "return_remaining_strings=True", "run.sh": "python train.py --other 1"})
        == []
    )


def test_an_old_parser_skips_unknown_recipe_keys(check):
    files = {
        "train.py": PARSED % "",
        "a.yaml": "epsilon_high: 1  # warning",
        "run.sh": "python train.py --config a.yaml",
    }
    assert_marked(check, files, "trl==0.15.2\ntransformers==4.49.0\n")


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (
            "from trl import SFTTrainer\nSFTTrainer(0, tokenizer=1)",
            "Write processing_class in place of tokenizer",
        ),
        (
            "import transformers\ntransformers.TrainingArguments(evaluation_strategy=1)",
            "Write eval_strategy in",
        ),
        ("import peft\npeft.LoraConfig(target_module=1)", "Write target_modules in"),
        (
            "from trl import setup_chat_format",
            "clone_chat_template from trl",
        ),
        (
            "from transformers.deepspeed import HfDeepSpeedConfig",
            "Import HfDeepSpeedConfig from transformers.integrations",
        ),
        ("from trl import setup_chat_format", "works with trl>=0.7.10,<=0.25.1"),
        ("from transformers import AutoModelForVision2Seq", "use AutoModelForImageTextToText"),
        ("from vllm.utils import get_open_port", "Import get_open_port from vllm.utils.network_utils"),
    ],
)
def test_advice_names_the_replacement(check, code, advice):
    (found,) = check({"train.py": code})
    assert advice.lower() in found.cause.lower()


def test_a_file_that_does_not_parse_is_listed_as_unchecked(check):
    assert check({"train.py": "import trl\ntype Newer = int int"}) == []
    assert "the Python in train.py" in [each.what for each in envdoctor.check(".").unchecked]


def test_an_adapter_for_another_release_gives_notes(check):
    files = {
        "train.py": "import adapters",
        "adapters/__init__.py": "import vllm\nif vllm.__version__ == '0.5.4':\n    from .old import engine",
        "adapters/old/__init__.py": "",
        "adapters/old/engine.py": "import vllm.worker  # note",
        "adapters/old/unused.py": "import vllm.core  # note",
    }
    assert_marked(check, files)


def test_many_faults_in_unreached_files_make_one_warning(check):
    names = ("AdamW", "TRANSFORMERS_CACHE", "AutoModelForVision2Seq", "AutoModelWithLMHead")
    found = check({f"tool{n}.py": f"from transformers import {name}" for n, name in enumerate(names)})
    assert [(each.severity, len(each.locations)) for each in found] == [("warning", 4), *[("note", 1)] * 4]


def test_code_after_an_early_return_may_not_run(check):
    code = """
        import transformers
        def main(arguments):
            if not arguments.old:
                return
            transformers.AdamW  # warning
        """
    assert_marked(check, code)


def test_the_hook_checks_a_changed_module_through_its_entry_point(check):
    check(
        {
            "train.py": "import helper",
            "helper.py": "from trl import setup_chat_format",
            "other.py": "import trl.gone",
        }
    )
    (project,) = [each for each in check_paths(["helper.py"], Facts(), related=True) if each.report.findings]
    found = [each for each in project.report.findings if each.rule.startswith("code-")]
    assert [(each.severity, each.locations[0].path) for each in found] == [("error", "helper.py")]
