"""Jobs that meet a fault, beside jobs that avoid it."""

import pytest

from envdoctor.cli.main import main
from tests.inputs.test_installs import _in_empty_folder  # noqa: F401
from tests.inputs.test_undocumented import check, write  # noqa: F401

SERVE = "vllm serve Qwen/Qwen2.5-0.5B"
COMPILE = "vllm-018-python310-compile"
MOE = "Qwen/Qwen3-30B-A3B"


@pytest.fixture
def find(check):  # noqa: F811
    def run(pins, files, *flags):
        write({"requirements.txt": pins.replace(" ", "\n"), **files})
        return {rule for rule, severity in check(".", *flags).items() if severity != "note"}

    return run


@pytest.mark.parametrize(
    ("pins", "flags", "is_found"),
    [
        ("vllm==0.18.0", "", True),
        ("vllm==0.18.0", "-O3", True),
        ("vllm==0.18.0", "--enforce-eager", False),
        ("vllm==0.18.0", "-O0", False),
        ("vllm==0.18.0", "-O 0", False),
        ("vllm==0.18.0 trl==1.0.0", "--enforce-eager", True),  # someone may train on these pins too
    ],
)
def test_the_flags_of_a_folder_that_only_serves(find, pins, flags, is_found):
    assert (COMPILE in find(pins, {"run.sh": f"{SERVE} {flags}"}, "--python-version=3.10")) == is_found


@pytest.mark.parametrize("variable", ["", "VLLM_ALLOW_INSECURE_SERIALIZATION=1"])
@pytest.mark.parametrize("server_script", ["run.sh", "serve.sh"])
def test_a_variable_of_the_server_counts_for_its_trainer(find, variable, server_script):
    trainer = "CUDA_VISIBLE_DEVICES=1 trl grpo --model_name_or_path m --use_vllm --vllm_mode server\n"
    server = f"CUDA_VISIBLE_DEVICES=0 {variable} trl vllm-serve --model m &\n"
    files = {"run.sh": trainer}
    files[server_script] = server + files.get(server_script, "")
    assert (
        "trl-server-dtype-not-serializable" in find("trl==0.18.2 vllm==0.9.1 transformers==4.52.4", files)
    ) == (not variable)


@pytest.mark.parametrize("keyword", ["", ", experts_implementation='eager'"])
def test_the_experts_implementation_in_the_code(find, keyword):
    code = "from transformers import AutoModelForCausalLM, Trainer\n"
    code += f"model = AutoModelForCausalLM.from_pretrained('{MOE}'{keyword})\nTrainer(model).train()\n"
    found = find("torch==2.8.0 transformers==5.5.4 accelerate", {"train.py": code}, "--gpu=A100")
    assert ("torch-28-grouped-mm" in found) == (not keyword)


@pytest.mark.parametrize("leaves", ["", "  deepspeed_moe_layer_cls_names: Qwen3MoeSparseMoeBlock\n"])
def test_the_leaf_modules_in_the_config_of_accelerate(find, leaves):
    files = {
        "zero3.yaml": f"distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config:\n  zero_stage: 3\n{leaves}",
        "run.sh": f"accelerate launch --config_file zero3.yaml -m trl.scripts.sft --model_name_or_path {MOE}",
    }
    found = find("trl==0.21.0 transformers==4.55.4 deepspeed==0.17.4", files)
    assert found.isdisjoint({"moe-zero3-uneven-experts", "zero3-moe-without-leaf"}) == bool(leaves)


@pytest.mark.parametrize(("trl", "is_found"), [("0.19.1", False), ("0.23.0", True)])
def test_online_dpo_imports_a_removed_class_only_in_later_releases(find, trl, is_found):
    code = "from trl import OnlineDPOTrainer\nOnlineDPOTrainer().train()\n"
    found = find(f"trl=={trl} vllm==0.12.0", {"train.py": code})
    assert any("guided-decoding" in rule for rule in found) == is_found


@pytest.mark.parametrize(("line", "is_found"), [("", False), ("model.weight.detach().numpy()", True)])
def test_an_old_torch_beside_numpy_2_fails_only_in_a_conversion(check, line, is_found):  # noqa: F811
    code = "from transformers import AutoModel, Trainer, TrainingArguments\n"
    code += f"model = AutoModel.from_pretrained('gpt2')\nTrainer(model, TrainingArguments('out')).train()\n{line}\n"
    write(
        {"requirements.txt": "torch==2.1.2\nnumpy==2.0.2\ntransformers==4.44.2\naccelerate", "train.py": code}
    )
    assert (check(".").get("numpy2-old-torch") == "error") == is_found


@pytest.mark.parametrize(
    ("line", "is_found"),
    [
        ("from trl.trainer.callbacks import SyncRefModelCallback", True),
        ("from trl.data_utils import is_conversational", False),
    ],
)
def test_an_own_trainer_that_takes_parts_of_trl(find, line, is_found):
    code = f"{line}\nfrom transformers import Trainer\nTrainer().train()\n"
    found = find("trl==0.15.2 transformers==5.3.0", {"train.py": code})
    assert ("trl-package-check-tuple" in found) == is_found


@pytest.mark.parametrize("datasets", ["", "datasets==3.1.0"])
def test_the_trainer_uses_pandas_only_through_an_installed_datasets(find, datasets):
    code = "from transformers import Trainer, TrainingArguments\n"
    code += "Trainer(args=TrainingArguments('out', report_to='none')).train()\n"
    pins = f"torch==2.6.0 transformers==4.46.3 accelerate numpy==2.0.2 pandas==2.0.3 {datasets}"
    assert ("numpy2-old-pandas" in find(pins, {"train.py": code, "run.sh": "python train.py"})) == bool(
        datasets
    )


@pytest.mark.parametrize(
    ("version", "line", "expected"),
    [
        ("1.13.0", "debug: false", None),
        ("1.13.0", "fork_mode: spawn", "unknown"),
        ("1.13.0", "fork_mode: spawn\ncompute_environment: AMAZON_SAGEMAKER", None),
        ("1.13.0", "ipex_config:\n  ipex: false", "missing"),
        ("0.28.0", "enable_cpu_affinity: false", "missing"),
        ("0.29.0", "enable_cpu_affinity: false", None),
    ],
)
def test_the_keys_of_the_config_of_accelerate(find, version, line, expected):
    files = {
        "a.yaml": f"distributed_type: MULTI_GPU\n{line}\n",
        "run.sh": "accelerate launch --config_file a.yaml t.py",
    }
    found = {
        rule.rpartition("-")[2] for rule in find(f"accelerate=={version}", files) if "accelerate-key" in rule
    }
    assert found == ({expected} if expected else set())


@pytest.mark.parametrize(("command", "expected"), [("pip", "error"), ("uv pip", "warning")])
def test_uv_may_end_a_conflict_with_a_pre_release(check, command, expected):  # noqa: F811
    write({"setup.sh": f"{command} install torch 'hydra-core>=1.3.2' antlr4-python3-runtime==4.13.2"})
    assert check("setup.sh")["unsatisfiable"] == expected


def test_the_older_name_of_a_keyword_is_the_most_similar_one(capsys):
    write(
        {
            "requirements.txt": "trl==0.10.1",
            "train.py": "from trl import SFTConfig\nSFTConfig(max_length=1)\n",
        }
    )
    main(["check", "requirements.txt", "train.py", "-v"])
    assert "write max_seq_length in place of max_length" in capsys.readouterr().out
