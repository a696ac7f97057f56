import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envdoctor.redaction import is_secret_name, redact, redact_url


@pytest.mark.parametrize(
    ("url", "clean"),
    [
        ("https://me:s3cret@host.example/simple", "https://host.example/simple"),
        ("https://me:s3@cret@host.example/simple", "https://host.example/simple"),
        ("git+https://s3cret@host.example/a/b.git@v1#egg=b", "git+https://host.example/a/b.git@v1#egg=b"),
        ("https://host.example/a.whl?Signature=s3cret&x=1#sha256=ab", "https://host.example/a.whl#sha256=ab"),
        ("https://host.example/t/ab-0123456789abcdef01234567/team", "https://host.example/t/****/team"),
        ("https://me:12/s3cret@host.example/simple", "https://host.example/simple"),
        ("https://me:/s3cret@10.0.0.2:8080/simple", "https://10.0.0.2:8080/simple"),
        ("https://me:7/s3cret@mirror/simple", "https://mirror/simple"),
        ("git+https://host.example:8443/a/b@release/v1", "git+https://host.example:8443/a/b@release/v1"),
        ("git+https://host.example:8443/a/b@v1.0.dev", "git+https://host.example:8443/a/b@v1.0.dev"),
        ("git+https://host.example:8443/a/b.git@my.fix", "git+https://host.example:8443/a/b.git@my.fix"),
        ("git+https://host.example/a/b.git@main", "git+https://host.example/a/b.git@main"),
    ],
)
def test_urls(url, clean):
    assert redact_url(url) == clean
    assert redact(f"from '{url}' today") == f"from '{clean}' today"


@pytest.mark.parametrize(
    "text",
    [
        "HF_TOKEN=s3cret trl sft",
        "export WANDB_API_KEY='s3cret two'",
        "--hub_token s3cret --bf16",
        "--api-key=s3cret",
        "--accessToken s3cret",
        "git+https//me:s3cret@host.example/a.git",
        "Command '['python', 'a.py', '--hub_token', 's3cret']' failed",
        "refused eyJhbGciOiJIUzI1NiJ9.s3cret_payload.signature",
        '{"password": "s3cret"}',
        "Authorization: Bearer s3cret",
        "AWS_SECRET_ACCESS_KEY = s3cret",
        "https://me:s3cret/with/slashes@host.example/simple",
        "login hf_s3cret" + "a" * 30,
    ],
)
def test_secrets_are_hidden(text):
    assert "s3cret" not in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "--max_tokens 512 --eos_token </s>",
        "tokenizers==0.21.0",
        "KeyError: 'vllm'",
        "secretstorage==3.3",
        "image:1@sha256:ab",
    ],
)
def test_other_text_is_kept(text):
    assert redact(text) == text


def test_names():
    assert is_secret_name("TRACKER_API_KEY")
    assert not is_secret_name("TOKENIZERS_PARALLELISM")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("ab1@:+%=-_.!$", min_size=1) | st.text("ab1/:+%=-_.!$", min_size=1))
def test_any_password_goes(password):
    assert redact(f"https://me:{password}@host.example/simple") == "https://host.example/simple"
