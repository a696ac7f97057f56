import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envdoctor.knowledge.condition_table import make_condition_loader, store_condition
from envdoctor.knowledge.expressions import format_condition, parse_condition
from envdoctor.knowledge.loader import load_matrix
from envdoctor.lint import read_example
from envdoctor.rules.context import build_stack_context, expand_contexts
from envdoctor.rules.infer import infer_facts
from tests import tiny

examples = st.lists(
    st.sampled_from(["a==1.0", "b==2.0", "c==3.0", "d", "python=3.11", "launch.packing=true", "complete"]),
    unique=True,
).map(" ".join)


def truth(condition, example):
    matrix = load_matrix()
    context = next(
        expand_contexts(build_stack_context(infer_facts(read_example(example), matrix), matrix), (), matrix)
    )
    return context.truth(parse_condition(condition, matrix.mask_of))


@pytest.mark.parametrize(
    ("condition", "example", "expected"),
    [
        ("vllm>=0.7.3", "vllm==0.7.3", True),
        ("vllm>=0.7.3", "vllm==0.7.2", False),
        ("vllm>=0.7.3", "", None),
        ("vllm>=0.7.3", "complete", False),
        ("vllm>=0.7.3", "vllm", None),
        ("vllm", "vllm", True),
        ("torch==2.6.0", "torch==2.6.0+cu124", True),
        ("transformers>=5.0.0", "transformers==5.0", True),
        ("trl<0.16.0", "trl==0.16.0.dev0", None),
        ("trl<0.17.0", "trl==0.16.0.dev0", True),
        ("verl>=0.5.0", "verl==0.5.0.dev0", True),
        ("verl<0.6.0", "verl==0.5.0.dev0", None),
        ("torch==2.5.1", "vllm==0.7.3", True),
        ("nccl==2.21.5", "torch==2.6.0", True),
        ("nccl==2.21.5", "nvidia-nccl-cu12==2.21.5 nvidia-nccl-cu13==2.28.9", None),
        ("gpu.cc < 8.0", "gpu=V100", True),
        ("gpu.cc >= 9.0", "gpu=B200", True),
        ("gpu.cc < 8.0", "gpu=Z9000", None),
        ("gpu.count > 1", "gpu=H100", None),
        ("gpu.count > 1", "gpu=H100:8", True),
        ("python == 3.10", "python=3.10.12", True),
        ("python < 3.10", "python=3.9", True),
        ("driver < 550.40.07", "driver=550.54.15", False),
        ("driver.cuda >= 12.6", "driver=535.104.05", False),
        ("host.kernel < 5.5", "host.kernel=5.15.0-107-generic", False),
        ("env.X == 0", "", None),
        ("env.X == 0", "closed=env", False),
        ("env.X", "env.X=0", False),
        ("env.X is set", "env.X=0", True),
        ("launch.zero in 1,2", "launch.zero=2", True),
        ("launch.temperature != 1", "launch.temperature=1.0", False),
        ("model.gdn", "model=/models/Qwen3.5-35B-A3B", True),
        ("model.gdn", "model=Qwen/Qwen2.5-7B", False),
        ("model.gdn", "model=/out/checkpoint-100", None),
        ("a or b and c", "a complete", True),
        ("(a or b) and c", "a complete", False),
    ],
)
def test_truth(condition, example, expected):
    assert truth(condition, example) is expected


@given(tiny.conditions, tiny.conditions, examples)
def test_kleene_logic(left, right, example):
    rank = {False: 0, None: 1, True: 2}
    one, other = rank[truth(left, example)], rank[truth(right, example)]
    assert rank[truth(f"({left}) and ({right})", example)] == min(one, other)
    assert rank[truth(f"({left}) or ({right})", example)] == max(one, other)
    assert rank[truth(f"not ({left})", example)] == 2 - one


@given(tiny.conditions, examples, examples)
def test_more_facts_never_reverse_a_verdict(condition, known, more):
    known = known.replace("complete", "")
    assert truth(condition, known) in (None, truth(condition, f"{known} {more}"))


@given(tiny.conditions, examples)
def test_a_condition_means_the_same_when_spelled_out(condition, example):
    assert truth(format_condition(parse_condition(condition)), example) is truth(condition, example)


@given(
    st.lists(
        st.sampled_from(
            ["a", "a>=1", "a>=", "not", "and", "or", "(", ")", "gpu.cc", "<", "~", "'['", "8", "is", "'"]
        )
    )
)
def test_the_parser_fails_only_with_a_cause(words):
    try:
        assert parse_condition(" ".join(words)).kind in ("and", "or", "not", "package", "fact")
    except ValueError as error:
        assert str(error)


@given(tiny.conditions)
def test_a_condition_is_the_same_after_the_compiled_matrix_is_loaded(text):
    condition = parse_condition(text, load_matrix().mask_of)
    table = {}
    number = store_condition(condition, table)
    assert repr(make_condition_loader(json.loads(json.dumps(list(table))))(number)) == repr(condition)
