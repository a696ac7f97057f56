from pathlib import Path

import pytest

from envdoctor.commands.triage.diagnose import diagnose
from envdoctor.commands.triage.signatures import index_signatures
from envdoctor.config import Config
from envdoctor.inputs.logs.log import LogReader
from envdoctor.knowledge.loader import load_matrix
from envdoctor.knowledge.rule_files import list_rule_files, read_rules
from envdoctor.lint import read_example


def test_every_rules_example_logs_lead_to_it(tmp_path):
    """With the facts of its first example, or with none where the signature is strong."""
    matrix = load_matrix()
    rules, _ = read_rules(list_rule_files([Path(__file__).parents[3] / "matrix/rules"]), matrix.mask_of)
    reader, path, missed = LogReader(index_signatures(matrix)), tmp_path / "job.log", []
    for rule in rules.values():
        firing = [example for kind in ("error", "warning", "note") for example in rule.examples.get(kind, ())]
        for text in rule.examples.get("logs", ()):
            is_strong = not set(rule.signatures).isdisjoint(reader.finder.within(text))
            if not (is_strong or firing):
                continue
            path.write_text(text, encoding="utf-8")
            stacks = [] if is_strong else [read_example(firing[0])]
            findings = diagnose([*reader.read(str(path), int, 1)], stacks, Config(), reader.finder).findings
            shown = [finding for finding in findings if finding.severity != "note"][:3]
            named = {
                name for finding in shown for name in (finding.rule, *matrix.rules[finding.rule].supersedes)
            }
            if rule.id not in named or shown[0].rule.startswith("unexplained"):
                missed.append((rule.id, text, [finding.rule for finding in shown]))
    assert not missed, "\n".join(map(str, missed))


@pytest.mark.parametrize(
    "line",
    [
        "{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.1}",
        "{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.1'}",
        "step:3 - actor/pg_loss:0.01 - actor/grad_norm:nan",
    ],
)
def test_a_symptom_is_a_warning_and_finds_its_causes_in_any_spelling(triage, line):
    findings = triage(line + "\n", gpu="H100", torch="2.5.0").findings
    found = {finding.rule: finding.severity for finding in findings}
    assert found["training-not-finite"] == "warning"
    assert "error" not in found.values()
    causes = triage(line + "\n", gpu="V100", transformers="4.51.3").findings
    assert next(f.severity for f in causes if f.rule == "fp16-overflow-without-bf16") == "warning"


def test_nan_in_a_metric_that_is_not_the_loss_is_no_symptom(triage):
    assert not triage("{'loss': 0.4, 'grad_norm': 1.2, 'rewards/format/std': nan}\n").findings


def test_a_log_that_ends_at_step_zero_is_a_stall_and_a_later_step_is_not(triage):
    start = "Train:   0%|          | 0/500 [00:00<?, ?it/s]\n"
    assert [finding.rule for finding in triage(start).findings] == ["ends-before-first-step"]
    assert not triage(start + "Train:   1%|          | 5/500 [00:10<16:00,  2.0s/it]\n").findings
