import pytest

OLD_ACCELERATE = "torch==2.4.0\ntransformers==4.51.3\naccelerate==0.33.0\n"
TRAINER_FAULT = "trainer-optimizer-train"
OLD_TRL = "torch==2.6.0\ntrl==0.16.0\ntransformers==4.57.6\n"
GRPO_FAULT = "trl-train-sampler-argument"
OLD_DEEPSPEED = "torch==2.6.0\ndeepspeed==0.15.4\ntransformers==4.50.3\n"
LOOP = "import torch\nfrom transformers import AutoModel\nAutoModel.from_pretrained(x)().loss.backward()\n"
GRPO = "from trl import GRPOConfig, GRPOTrainer\n"


@pytest.fixture
def judge(envdoctor, tmp_path):
    def run(rule, pins, code, script="torchrun --nproc_per_node 8 train.py", **files):
        files = {f"{name}.py": text for name, text in files.items()} | {"requirements.txt": pins}
        files |= {"train.py": code, "run.sh": script, "ds.json": '{"zero_optimization": {"stage": 2}}'}
        files["zero3.json"] = '{"zero_optimization": {"stage": 3}}'
        for name, text in files.items():
            if text:
                (tmp_path / name).write_text(text)
        findings = envdoctor("check", ".", "--gpu", "H100:8", "--format", "json").json["findings"]
        return next((each["severity"] for each in findings if rule in (each["rule"], *each["also"])), None)

    return run


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (LOOP, "note"),
        ("from transformers import Trainer\n" + LOOP, "note"),
        ("from transformers import Trainer\nTrainer().train()", "error"),
        ("import transformers as t\nclass Mine(t.Seq2SeqTrainer): ...\nMine().train()", "error"),
        ("from trl import SFTTrainer\nSFTTrainer().train()", "error"),
        ("import swift\n" + LOOP, "error"),
        ("from transformers.trainer import get_scheduler\nget_scheduler()\n" + LOOP, "note"),
        ("from transformers.trainer import Trainer\nTrainer().train()", "error"),
        ("import transformers\ngetattr(transformers, name)().train()\n" + LOOP, "warning"),
        ("import importlib\nimportlib.import_module(name)\n" + LOOP, "warning"),
        ("from transformers import *\n" + LOOP, "warning"),
    ],
)
def test_use_decides_the_severity(judge, code, expected):
    assert judge(TRAINER_FAULT, OLD_ACCELERATE, code) == expected


@pytest.mark.parametrize(("imports", "expected"), [("import helper\nhelper.go()\n", "error"), ("", "note")])
def test_a_module_counts_only_if_an_entry_point_imports_it(judge, imports, expected):
    helper = "from transformers import Trainer\ndef go():\n    Trainer().train()\n"
    assert judge(TRAINER_FAULT, OLD_ACCELERATE, imports + LOOP, helper=helper) == expected


def test_a_training_script_that_nothing_launches_counts(judge):
    other = "from transformers import Trainer\nTrainer().train()"
    assert judge(TRAINER_FAULT, OLD_ACCELERATE, LOOP, finetune=other) == "error"


def test_a_program_that_is_not_in_sight_may_use_anything(judge):
    script = "torchrun train.py\ntorchrun /elsewhere/train.py"
    assert judge(TRAINER_FAULT, OLD_ACCELERATE, LOOP, script) == "error"


def test_a_framework_command_uses_parts_for_the_job(judge):
    assert judge(TRAINER_FAULT, OLD_ACCELERATE + "trl==0.9.6", LOOP, "torchrun train.py\ntrl sft") == "error"


def test_code_that_does_not_train_settles_nothing(judge):
    code = "import torch\nprint(torch.ones(1))"
    assert judge(TRAINER_FAULT, OLD_ACCELERATE, "", "python prepare.py", prepare=code) == "error"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("GRPOTrainer(args=GRPOConfig()).train()", "error"),
        ("from transformers import Trainer\nTrainer(args=GRPOConfig()).train()", "note"),
        (
            "class A(GRPOTrainer):\n    def _get_train_sampler(self, d=None): ...\nA(args=GRPOConfig()).train()",
            "note",
        ),
    ],
)
def test_a_fault_in_one_trainer(judge, code, expected):
    assert judge(GRPO_FAULT, OLD_TRL, GRPO + code) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from trl import AutoModelForCausalLMWithValueHead", "note"),
        ("from trl import DPOTrainer, SFTTrainer\nSFTTrainer().train()", "error"),
    ],
)
def test_an_import_fails_whatever_the_method(judge, code, expected):
    pins = "torch==2.10.0\ntrl==0.9.6\ntransformers==5.2.0\n"
    assert judge("trl-dpo-vision2seq-import", pins, "", "", critic=code) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("Trainer().train()", None),
        ("Trainer().train(resume_from_checkpoint=args.path)", "note"),
        ("Trainer().train(resume_from_checkpoint=True)", "error"),
        (
            "torch.load = partial(torch.load, weights_only=False)\nTrainer().train(resume_from_checkpoint=True)",
            "note",
        ),
    ],
)
def test_the_code_settles_a_trigger(judge, code, expected):
    code = f"import torch\nfrom transformers import Trainer\n{code}"
    script = "torchrun --nproc_per_node 8 train.py --deepspeed ds.json"
    assert judge("deepspeed-resume-weights-only", OLD_DEEPSPEED, code, script) == expected


def test_every_model_that_the_code_loads_is_judged(judge):
    code = (
        "from transformers import AutoModelForCausalLM as Auto, Trainer\n"
        "policy, judge = Auto.from_pretrained('Qwen/Qwen2.5-7B'), Auto.from_pretrained('Qwen/Qwen3-8B')\n"
        "Trainer(policy).train()"
    )
    assert judge("model-newer-than-transformers", "transformers==4.49.0", code, "") == "error"


@pytest.mark.parametrize(("imports", "expected"), [("", "note"), ("import vllm\n", "error")])
def test_a_compiled_package_that_the_job_does_not_import(judge, imports, expected):
    pins = "pip install torch==2.5.1 transformers==4.51.3\npip install --no-deps vllm==0.8.5\n"
    assert judge("built-for-other-torch", "", imports + LOOP, pins + "torchrun train.py") == expected


@pytest.mark.parametrize(
    ("flags", "indent", "expected"),
    [
        ("--tuner lora", "if x: ", "warning"),
        ("--cfg $CFG", "if x: ", "warning"),
        ("", "if x: ", "note"),
        ("", "", "error"),
    ],
)
def test_a_trigger_that_the_command_may_ask_for(judge, flags, indent, expected):
    pins = "torch==2.10.0\ntransformers==4.57.6\ndeepspeed==0.19.2\ntrl==0.24.0\npeft==0.18.1"
    code = f"import peft, trl\n{indent}peft.get_peft_model(m, c)\ntrl.SFTTrainer().train()"
    script = f"torchrun train.py --deepspeed zero3.json {flags}"
    assert judge("trl-zero3-peft-deepspeed-0192", pins, code, script) == expected


@pytest.mark.parametrize(
    ("imports", "error", "warning"),
    [
        ("import peft\nimport trl", "error", None),
        ("import transformers\nimport trl", None, "warning"),
        ("import trl\nimport peft\nimport transformers", None, None),
    ],
)
def test_the_order_of_imports_decides_whether_a_patch_comes_in_time(judge, imports, error, warning):
    pins, code = "peft==0.17.1\ntransformers==5.5.4\ntrl==1.2.0\n", f"{imports}\ntrl.SFTTrainer(m).train()"
    assert judge("peft-hybridcache-import", pins, code) == error
    assert judge("peft-hybridcache-import-order", pins, code) == warning


@pytest.mark.parametrize(("trainer", "is_struck"), [("SFTTrainer", False), ("DPOTrainer", True)])
def test_unsloth_does_not_run_every_trainer_that_it_imports(judge, trainer, is_struck):
    pins = "unsloth==2024.11.7\ntrl==0.11.4\ntransformers==4.46.3\n"
    code = f"import unsloth\nimport trl\ntrl.{trainer}(m).train()"
    assert (judge("trl-get-batch-samples-clash", pins, code, "") in ("error", "warning")) == is_struck


@pytest.mark.parametrize(("call", "expected"), [("load_dataset(name)", "error"), ("", "note")])
def test_a_function_that_is_only_imported_is_not_used(judge, call, expected):
    code = f"from datasets import load_dataset\n{call}\n{LOOP}"
    assert (
        judge("datasets-new-fsspec", "transformers==4.49.0\ndatasets==2.14.4\nfsspec==2025.3.2\n", code)
        == expected
    )


@pytest.mark.parametrize(
    ("trl", "script", "expected"),
    [
        ("0.23.1", "python train.py", "error"),
        ("0.24.0", "python train.py", None),
        ("0.24.0", "trl sft", None),
    ],
)
def test_the_parser_of_a_newer_trl_supplies_a_missing_type(judge, trl, script, expected):
    pins = f"transformers==4.56.1\naccelerate==1.7.0\ntrl=={trl}\n"
    code = "import trl\nargs = trl.TrlParser(trl.SFTConfig).parse_args_and_config()\ntrl.SFTTrainer(m, args).train()"
    assert (
        judge("transformers-456-parallelism-config", pins, code * (script != "trl sft"), script) == expected
    )


@pytest.mark.parametrize(("other", "expected"), [("", "note"), ("trl.RewardTrainer(m).train()", "error")])
def test_the_old_ppo_trainer_has_a_loop_of_its_own(judge, other, expected):
    pins = "trl==0.7.10\ntransformers==4.37.2\naccelerate==1.15.0\n"
    code = f"import trl\ntrl.PPOTrainer(config, m).step(queries, responses, rewards)\n{other}"
    assert judge("trainer-dispatch-batches", pins, code) == expected
