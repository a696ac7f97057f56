"""Takes credentials out of text that came from a user's files or environment."""

from __future__ import annotations

import re

HIDDEN = "****"

# Patterns are compiled on first use, as most runs have nothing to hide.
_HOST = r"(?:(?!v?\d)(?:[\w-]+\.)+[a-z]{2,}|\d+(?:\.\d+){3})(?![\w.-])|[\w-]+(?::\d|/simple)"
# "a:1/b@c" is a port, a path and a git ref, unless c can only be a host.
_USERINFO = (
    rf"(?<=://)(?:[^/\s]*@|[^/\s:@]+:(?:(?!\d*/)[^\s@]{{1,200}}@|[^\s@]{{1,200}}(?<!\.git)@(?={_HOST})))"
)
_BARE_USERINFO = (
    r"(?<![\w.%-])[\w.%-]+:[^\s:@/]{1,200}@(?=[\w.-]+(?::\d+)?/)"  # the scheme mistyped or left out
)
_QUERY = r"\?[^#]*"
_PATH_TOKEN = r"(?<=/t/)[\w-]{20,}(?=/)|(?<=cloudsmith\.io/)(?!public/|basic/)\w+(?=/)"
_URL = r"://[^\s'\"<>]+"
_SECRET_NAME = (
    r"(?i)secret|passw(?:or)?d|passphrase|credential|api_?key|authorization|token$"
    r"|(?:^|[_.-])(?:token|key|pass|pat|auth|cookie|webhook|dsn)(?:$|[_.-](?:id|url)$)"
)
_NOT_SECRET_NAME = r"(?i)(?:^|[_.-])(?:(?:eos|bos|pad|unk|per)[_-]token|(?:prompt|input|label)[_-]key)$"
_AFTER_OPTION = r"(?:[ \t]+(?!-)|[\"'], ?(?=[\"'][^-]))"  # in a command line, or a printed list of arguments
_NAME_BEFORE_VALUE = rf"(?<![\w.-])(?:([\w.-]+)[\"']?[ \t]*[=:](?!=)[ \t]*|(--[\w.-]+){_AFTER_OPTION})"
_VALUE = r"(?i)\"[^\"\n]*\"|'[^'\n]*'|(?:(?:bearer|basic) +)?[^\s,]+"
_KNOWN_TOKEN = (
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{20,}|pypi-[\w-]{50,}|AKIA[A-Z0-9]{16}|xox[abpr]-[\w-]{10,}|wandb_v1_\w{20,}"
    r"|(?<!-)eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)"
)


def is_secret_name(name: str) -> bool:
    """Whether a variable, option or key of this name holds a credential."""
    return bool(re.search(_SECRET_NAME, name)) and not re.search(_NOT_SECRET_NAME, name)


def redact_url(url: str) -> str:
    """The URL without its user, password, query or access token."""
    return re.sub(_PATH_TOKEN, HIDDEN, re.sub(_QUERY, "", re.sub(_USERINFO, "", url)))


def redact(text: str) -> str:
    """The text without credentials in URLs, values of secret names, or tokens of a known shape."""
    text = re.sub(_URL, lambda url: redact_url(url[0]), text)
    text = re.sub(_BARE_USERINFO, "", text) if "@" in text else text
    kept, position = [], 0
    for named in re.finditer(_NAME_BEFORE_VALUE, text):
        if named.start() < position or not is_secret_name(named[1] or named[2]):
            continue
        if value := re.compile(_VALUE).match(text, named.end()):
            kept += [text[position : value.start()], HIDDEN]
            position = value.end()
    return re.sub(_KNOWN_TOKEN, HIDDEN, "".join(kept) + text[position:])
