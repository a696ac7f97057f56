"""The settings that a training script takes from its options and its recipe."""

import pytest

from envdoctor.inputs.launch.reader import read_launch
from envdoctor.inputs.shell.files import ScriptFiles
from envdoctor.model.facts import UNKNOWN
from tests.inputs.launch.test_jobs import only_job, project, values  # noqa: F401
from tests.inputs.test_undocumented import check, write  # noqa: F401

RECIPE = """model:
  name: Qwen/Qwen3-8B
  attention: flash_attention_2
train:
  steps: 4
  warmup_ratio: 0.1
sft:
  size: 1
dpo:
  size: 2
size: 3
fast: true
slow: false
"""
WITH_RECIPE = "python train.py --config run.yaml"


def write_script(value, before=""):
    call = f"SFTTrainer(args=SFTConfig(gradient_accumulation_steps={value})).train()"
    write({"run.yaml": RECIPE, "train.py": f"from trl import SFTConfig, SFTTrainer\n{before}\n{call}\n"})


@pytest.mark.parametrize(
    ("value", "before", "expected"),
    [
        ('cfg["train"]["steps"]', "", 4),
        ('int(cfg["train"].get("steps", 1))', "", 4),
        ("self.config.train.steps", "", 4),
        ('section["steps"]', "", 4),
        ('part["size"]', 'part = cfg["dpo"]', 2),
        ("steps", 'steps = cfg["train"]["steps"]', 4),
        ('cfg["size"]', "", 3),
        ('2 if cfg["fast"] else 1', "", 2),
        ("2 if fast else 1", "fast = False", 1),
        ("steps", 'steps = 2 if cfg.get("slow") else cfg["size"]', 3),
        ('2 if cfg["other"] else 1', "", UNKNOWN),
        ('cfg["grpo"]["size"]', "", UNKNOWN),
        ('cfg[stage]["size"]', "", UNKNOWN),
        ('cfg["train"]["steps"] // ranks', "", UNKNOWN),
        ("steps", 'steps = cfg["train"]["steps"]\nif small:\n    steps = 1', UNKNOWN),
        ('cfg["train"]["steps"]', 'cfg["train"]["steps"] //= ranks', UNKNOWN),
        ("a", "a = b\nb = a", UNKNOWN),
    ],
)
def test_values_of_the_recipe(value, before, expected):
    write_script(value, before)
    assert values(only_job(WITH_RECIPE), ["grad_accum"]) == {"grad_accum": expected}


@pytest.mark.parametrize(
    ("options", "before", "expected"),
    [
        ("", "", 8),
        ("--steps 2", "", 2),
        ("-s 2", "", 2),
        ("--ste 2", "", UNKNOWN),
        ('"$@"', "", UNKNOWN),
        ("--config run.yaml", "", 4),
        ("", "parser.set_defaults(**saved)", UNKNOWN),
        ("", "args.steps *= 2", UNKNOWN),
        ("", 'parser.add_argument("--fast", dest="steps", action="store_const", const=1)', UNKNOWN),
    ],
)
def test_options_and_their_defaults(options, before, expected):
    write_script("args.steps", f'parser.add_argument("-s", "--steps", default=8)\n{before}')
    assert values(only_job(f"python train.py {options}"), ["grad_accum"]) == {"grad_accum": expected}


def test_a_default_is_unknown_without_a_command():
    text = (
        'import trl\nparser.add_argument("--n", default=8)\ntrl.SFTConfig(gradient_accumulation_steps=args.n)'
    )
    assert values(only_job(text, "train.py"), ["grad_accum"]) == {"grad_accum": UNKNOWN}


def test_the_default_recipe_is_read():
    write_script('cfg["train"]["steps"]', 'parser.add_argument("--config", default="run.yaml")')
    assert values(only_job("python train.py"), ["grad_accum"]) == {"grad_accum": 4}


LOAD = 'AutoModelForCausalLM.from_pretrained(cfg["model"]["name"], attn_implementation=cfg["model"]["attention"])'


@pytest.mark.parametrize(
    ("before", "attention"),
    [
        (LOAD, "flash_attention_2"),
        (f"if quantize:\n    {LOAD}\nelse:\n    {LOAD}", "flash_attention_2"),
        (f"try:\n    {LOAD}\nexcept ImportError:\n    AutoModelForCausalLM.from_pretrained(name)", UNKNOWN),
    ],
)
def test_the_model_and_its_attention(before, attention):
    write_script("1", before)
    expected = {"model": "Qwen/Qwen3-8B", "attention": attention}
    assert values(only_job(WITH_RECIPE), expected) == expected


def test_a_secret_is_not_taken_from_the_recipe():
    write(
        {
            "run.yaml": "hub:\n  id: hunter2",
            "train.py": 'import trl\nTrainer(trl.SFTConfig(hub_token=cfg["hub"]["id"]))',
        }
    )
    assert "hunter2" not in repr(only_job(WITH_RECIPE))


@pytest.mark.parametrize(
    ("arguments", "before", "expected"),
    [
        ('**cfg["train"]', "", {"launch-option-missing": "error"}),
        ('**cfg["train"]', 'cfg["train"].pop("warmup_ratio")', {}),
        ('**cfg["train"]', 'for key in OLD:\n    del cfg["train"][key]', {}),
        ('warmup_ratio=cfg["train"]["warmup_ratio"]', "", {"code-unexpected-keyword": "error"}),
    ],
)
def test_a_removed_keyword_is_reported_once(check, arguments, before, expected):  # noqa: F811
    script = f"from trl import SFTConfig, SFTTrainer\n{before}\nSFTTrainer(m, args=SFTConfig({arguments})).train()\n"
    pins = "trl==1.21.0\ntransformers==5.27.1\n"
    recipe = "train:\n  warmup_ratio: 0.1\n  max_steps: 2\n"
    write({"run.yaml": recipe, "train.py": script, "run.sh": WITH_RECIPE, "requirements.txt": pins})
    assert {rule: level for rule, level in check(".").items() if level != "note"} == expected


@pytest.mark.parametrize(("step", "roles"), [("optimizer.step()", ["infer", "trainer"]), ("", ["infer"])])
def test_a_loop_beside_an_engine_is_a_training_job(step, roles):
    write({"grpo.py": f"from vllm import LLM\nengine = LLM('m')\n{step}\n"})
    jobs = read_launch("python grpo.py", ScriptFiles("run.sh")).jobs
    assert [job.values["launch.role"].value for job in jobs] == roles


@pytest.mark.parametrize(("user", "severity"), [("download.py", "note"), ("train.py", "error")])
def test_an_inference_script_does_not_make_every_file_part_of_a_job(check, user, severity):  # noqa: F811
    files = {
        "train.py": "loss.backward()\n",
        "generate.py": "import vllm\nvllm.LLM(name)\n",
        "download.py": "",
    }
    files[user] += "import datasets\ndatasets.load_dataset(name)\n"
    pins = "vllm==0.7.2\ntransformers==4.49.0\ndatasets==2.14.4\nfsspec==2025.3.2\n"
    write({**files, "requirements.txt": pins, "run.sh": "torchrun train.py"})
    assert check(".")["datasets-new-fsspec"] == severity


@pytest.mark.parametrize(("imports", "is_refused"), [("import unsloth", False), ("", True)])
def test_unsloth_corrects_the_batch_of_grpo(check, imports, is_refused):  # noqa: F811
    config = "trl.GRPOConfig(per_device_train_batch_size=1, num_generations=8)"
    script = f"{imports}\nimport trl\ntrl.GRPOTrainer(m, r, {config}).train()"
    write({"train.py": script, "run.sh": "python train.py", "requirements.txt": "unsloth\ntrl==0.24.0"})
    assert ("launch-grpo-batch-misfit" in check(".")) == is_refused


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("training_args.packing = False", None),
        ("if short:\n    training_args.packing = False", UNKNOWN),
        ("", True),
    ],
)
def test_an_assignment_replaces_a_parsed_option(change, expected):
    write({"train.py": f"import trl\n{change}\ntrl.SFTTrainer(m, training_args).train()"})
    assert values(only_job("python train.py --packing"), ["packing"]) == {"packing": expected}
