import pytest

from envdoctor.commands.triage.missing_symbols import MissingSymbol, parse_missing_symbol
from envdoctor.knowledge.versions import satisfies

GUIDED = "ImportError: cannot import name 'GuidedDecodingParams' from 'vllm.sampling_params'"
WORKER = "ModuleNotFoundError: No module named 'vllm.worker'"


@pytest.mark.parametrize(
    ("message", "want"),
    [
        (GUIDED, MissingSymbol("name", "GuidedDecodingParams", "vllm.sampling_params")),
        ("ImportError: cannot import name 'a' from partially initialized module 'b'", None),
        (WORKER, MissingSymbol("module", "vllm.worker", "")),
        ("AttributeError: module 'torch.amp' has no attribute 'x'", MissingSymbol("name", "x", "torch.amp")),
        (
            "TypeError: LLM.__init__() got an unexpected keyword argument 'x'",
            MissingSymbol("keyword", "x", "LLM.__init__"),
        ),
        ("AttributeError: 'LLM' object has no attribute 'x'", MissingSymbol("attribute", "x", "LLM")),
        ("AttributeError: 'NoneType' object has no attribute 'x'", None),
        ("ImportError: a/_C.so: undefined symbol: _ZN3c10x", MissingSymbol("symbol", "_ZN3c10x", "a/_C.so")),
        (
            "peft>=0.11,<=0.15.1 is required for it, but found peft==0.17.0.",
            MissingSymbol("version", ">=0.11,<=0.15.1", "peft"),
        ),
        (
            "ImportError: X requires PyTorch >= 2.6, but it is older",
            MissingSymbol("version", ">=2.6", "torch"),
        ),
        (
            "ImportError: this requires NumPy 2.0 or newer, found 1.26.4",
            MissingSymbol("version", ">=2.0", "numpy"),
        ),
        ("ValueError: top_p must be >= 0", None),
    ],
)
def test_what_a_message_wants(message, want):
    assert parse_missing_symbol(message, {"peft", "torch", "numpy"}) == want


def test_a_removed_module_gives_who_wants_it_its_releases_and_pins(triage, traceback):
    first = triage(traceback(WORKER, "rollouts/engine.py:<module>"), vllm="0.12.0", rollouts="1.0").findings[
        0
    ]
    assert (first.rule, first.severity, first.subjects) == ("missing-module", "error", ("rollouts", "vllm"))
    assert first.message == "rollouts 1.0 needs vllm.worker, which vllm 0.12.0 lacks"
    assert first.cause.startswith("It is in vllm 0.1.1 to 0.11.0")
    assert first.pins == ("vllm==0.11.0",)


def test_without_versions_it_still_gives_the_releases(triage, traceback):
    first = triage(traceback(WORKER)).findings[0]
    assert first.message == "Your code needs vllm.worker, which vllm lacks"
    assert "<=0.11.0" in first.fix and not first.pins


def test_a_release_that_has_the_name_is_not_blamed(triage, traceback):
    findings = triage(traceback(WORKER, "rollouts/engine.py:<module>"), vllm="0.8.5").findings
    found = next(finding for finding in findings if finding.rule == "not-the-listed-install")
    assert not found.pins and "missing-module" not in [finding.rule for finding in findings]


def test_a_rule_the_matrix_and_check_give_one_finding_for_one_cause(triage, traceback):
    report = triage(traceback(GUIDED, "trl/trainer/grpo_trainer.py:<module>"), trl="0.23.0", vllm="0.12.0")
    about = [
        f for f in report.findings if "GuidedDecodingParams" in f.cause + f.message and f.severity != "note"
    ]
    assert about == [report.findings[0]]
    assert {"trl", "vllm"} <= set(about[0].subjects) and about[0].pins


def test_a_refused_version_gives_a_pin_in_the_range(triage, traceback):
    error = "ImportError: peft>=0.11.1,<=0.15.1 is required for a normal functioning, but found peft==0.17.0."
    log = traceback(error, "tuner/misc.py:check", "transformers/utils/versions.py:require_version")
    first = triage(log).findings[0]
    assert (first.rule, first.subjects) == ("version-refused", ("tuner", "peft"))
    assert satisfies(first.pins[0].removeprefix("peft=="), ">=0.15,<=0.15.1")


def test_a_name_that_the_matrix_lacks_gives_the_release_of_the_callers_day(triage, traceback):
    log = traceback("ImportError: cannot import name 'Unheard' from 'peft'", "trl/models/utils.py:<module>")
    first = triage(log, trl="0.15.1", peft="0.17.0").findings[0]
    assert (first.rule, first.subjects) == ("missing-name", ("trl", "peft"))
    assert first.look_at == ("Try peft==0.14.0, the newest when trl 0.15.1 came out.",)


def test_an_undefined_symbol_names_the_extension(triage):
    log = "ImportError: /env/site-packages/causal_conv1d/_C.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"
    (finding,) = triage(log).findings
    assert set(finding.subjects) == {"torch", "causal-conv1d"}


@pytest.mark.parametrize(
    ("error", "subjects"),
    [
        ("AttributeError: 'DeepSpeedZeRoOffload' object has no attribute 'unheard_of'", {"trl", "deepspeed"}),
        ("AttributeError: 'GRPOTrainer' object has no attribute 'unheard_of'", {"trl", "transformers"}),
        (
            "TypeError: __init__() got an unexpected keyword argument 'guided_decoding_backend'",
            {"trl", "vllm"},
        ),
        ("ImportError: libcudart.so.13: cannot open shared object file", {"torch", "vllm"}),
    ],
)
def test_one_pasted_line_still_names_the_packages(triage, error, subjects):
    first = triage(error, trl="1.0.0", deepspeed="0.18.0", vllm="0.20.0", torch="2.11.0+cu128").findings[0]
    assert subjects <= set(first.subjects)


def test_the_version_in_the_log_outranks_a_listing(triage):
    log = "INFO 03-01 10:00:00 [core.py:58] Initializing a V1 LLM engine (v0.8.5) with config: model='m'\n"
    report = triage(log, vllm="0.7.3")
    assert "vllm 0.8.5" in report.checked[1]
    assert ("vllm 0.7.3", "the log was written by 0.8.5") in report.unchecked


@pytest.mark.parametrize(
    "error",
    [
        "ImportError: cannot import name 'load' from 'utils' (/job/utils.py)",
        "ModuleNotFoundError: No module named 'distributed.device_mesh'",
    ],
)
def test_your_own_module_is_not_taken_for_part_of_a_package(triage, traceback, error):
    assert triage(traceback(error)).findings[0].rule == "error-in-own-code"


def test_a_listed_package_that_is_not_found_is_no_bug_in_your_code(triage, traceback):
    report = triage(traceback("ModuleNotFoundError: No module named 'peft'"), peft="0.17.0")
    assert [finding.rule for finding in report.findings] == ["not-the-listed-install"]


def test_a_decorator_does_not_hide_the_caller(triage, traceback):
    error = "TypeError: hf_hub_download() got an unexpected keyword argument 'unheard_of'"
    log = traceback(error, "tuner/hub.py:fetch", "huggingface_hub/utils/_validators.py:_inner_fn")
    first = triage(log).findings[0]
    assert (first.rule, first.subjects) == ("unexpected-keyword", ("tuner", "huggingface-hub"))


def test_no_release_of_the_day_is_given_for_a_caller_older_than_the_matrix(triage, traceback):
    log = traceback("ModuleNotFoundError: No module named 'torch._unheard'", "deepspeed/utils.py:<module>")
    assert not triage(log, deepspeed="0.3.0", torch="2.1.0").findings[0].look_at


@pytest.mark.parametrize(
    ("error", "installed", "pin"),
    [
        ("No module named 'torch.distributed.device_mesh'", {"torch": "2.1.0"}, "torch==2.2."),
        ("AttributeError: module 'torch' has no attribute 'accelerator'", {"torch": "2.5.1"}, "torch==2.6."),
        ("cannot import name 'HfFolder' from 'huggingface_hub'", {"huggingface_hub": "1.1.0"}, "hub==0.36."),
    ],
)
def test_names_of_the_lower_layers_give_pins(triage, traceback, error, installed, pin):
    log = traceback(error if "Error" in error else f"ImportError: {error}", "tuner/run.py:<module>")
    assert pin in triage(log, **installed).findings[0].pins[0]


def test_an_argument_that_the_provider_only_forwards_is_blamed_on_its_caller(triage, traceback):
    error = "TypeError: EngineArgs.__init__() got an unexpected keyword argument 'worker_extension_cls'"
    log = traceback(error, "trl/scripts/vllm_serve.py:main", "vllm/entrypoints/llm.py:__init__")
    first = triage(log, trl="0.17.0", vllm="0.7.3").findings[0]
    assert first.message.startswith("trl 0.17.0 needs the argument worker_extension_cls")
    assert first.subjects == ("trl", "vllm")


def test_the_error_that_a_lazy_import_quotes_is_its_cause(triage):
    log = (
        "RuntimeError: Failed to import trl.trainer.grpo_trainer because of the following error"
        " (look up to see its traceback):\nNo module named 'mergekit'\n"
    )
    findings = triage(log, trl="0.22.2", transformers="5.6.0", ms_swift="4.1.3").findings
    assert (findings[0].rule, findings[0].severity) == ("trl-package-check-tuple-in-framework", "error")


@pytest.mark.parametrize(("owner", "matches"), [("DPOTrainer.", True), ("_other_", False)])
def test_a_signature_names_a_whole_function(triage, owner, matches):
    log = f"TypeError: {owner}get_batch_samples() takes 3 positional arguments but 4 were given\n"
    rules = [
        one.rule
        for one in triage(log, trl="0.11.4", transformers="4.50.0").findings
        if one.severity == "error"
    ]
    assert ("trl-get-batch-samples-clash" in rules) == matches
