"""Removes credentials from text that came from a user's files or environment.

A credential is found by what stands around it, by the prefix that its service gives it, or because it is long and
random. Patterns are compiled on first use, because most runs have nothing to hide.
"""

from __future__ import annotations

import functools
import itertools
import re

HIDDEN = "****"

_URL = r"://[^\s'\"<>]+"
_HOST = r"(?:(?!v?\d)(?:[\w-]+\.)+[a-z]{2,}|\d+(?:\.\d+){3})(?![\w.-])|[\w-]+(?::\d|/simple)"
# "a:1/b@c" is a port, a path and a git ref, unless c can only be a host.
_USERINFO = (
    rf"(?<=://)(?:[^/\s]*@|[^/\s:@]+:(?:(?!\d*/)[^\s@]{{1,200}}@|[^\s@]{{1,200}}(?<!\.git)@(?={_HOST})))"
)
_USERINFO_WITHOUT_SCHEME = r"(?<![\w.%-])[\w.%-]+:[^\s:@/]{1,200}@(?=[\w.-]+(?::\d+)?/)"
_QUERY = r"\?[^#]*"
# Where conda, Cloudsmith and Gemfury put a token, which may be too short to look random.
_PATH_TOKEN = (
    r"(?<=/t/)[\w-]{20,}(?=/)|(?<=cloudsmith\.io/)(?!public/|basic/)\w+(?=/)"
    r"|(?<=\.fury\.io/)[\w-]+(?=/(?!-/|simple\b|pypi\b)[\w-])"
)

_SECRET_NAME = (
    r"(?i)secret|passw(?:or)?d|passphrase|credential|api_?key|authorization|token$"
    r"|(?:^|[_.-])(?:token|key|pass|pat|auth|cookie|webhook|dsn)(?:$|[_.-](?:id|url)$)"
)
_NOT_SECRET_NAME = r"(?i)(?:^|[_.-])(?:(?:eos|bos|pad|unk|per)[_-]token|(?:prompt|input|label)[_-]key)$"
_NEXT_ARGUMENT = r"(?:[ \t]+(?!-)|[\"'], ?(?=[\"'][^-]))"  # in a command line or a printed list
_NAME_BEFORE_VALUE = (
    rf"(?<![\w.-])(?:([\w.-]+)(?:\\*[\"']\]?)?[ \t]*[=:](?!=)[ \t]*|(--[\w.-]+){_NEXT_ARGUMENT})"
)
_VALUE = r"(?i)\\*\"[^\"\n]*\"|'[^'\n]*'|(?:(?:bearer|basic|token) +)?[^\s,]+"
_BEFORE_PASSWORD = (
    rf"\bBearer +(?![a-z]+\b)|\bwandb login (?:--relogin )?(?!-)|(?:\bsshpass|\blogin [^\n]{{0,80}}?) -p +"
    rf"|(?<![\w-])(?:-u|--user){_NEXT_ARGUMENT}[\"']?[\w.@-]+:(?!//)"
    r"|\b(?:mysql|mariadb)\w* (?:[^\n]{0,80}? )?-p"
    r"|\b(?i:passw(?:or)?d|passphrase|secret|api.key)(?: is| was)? +['\"]?(?=[^\s\d]*\d)(?=\d*[A-Za-z])"
)
_KNOWN_TOKEN = (
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-[\w-]{20,}|pypi-[\w-]{50,}|A[KS]IA[A-Z0-9]{16}|xox[abpr]-[\w-]{10,}|wandb_v1_\w{20,}"
    r"|(?<!-)eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]*)"
)

_MIN_KEY_LENGTH = 16
_POSSIBLE_KEY = rf"(?a)[\w+/-]{{{_MIN_KEY_LENGTH},}}"
_HEX = r"[0-9a-fA-F]"
_HEX_KEY = rf"(?<!{_HEX})(?:{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}|{_HEX}{{20,}})"
_FILE_PATH = r"(?:[\w.+@=~-]{0,255}/){1,40}"
# Text that looks random and is public.
_PUBLIC_TEXT = (
    # Commit ids and file hashes, in a URL or after a word that names them.
    r"(?:@|#|/(?:commits?|blob|tree|archive|resolve|raw|tarball|zipball)/|wheels\.vllm\.ai/|vllm-wheels[\w.-]*/"
    r"|githubusercontent\.com/[\w.-]+/[\w.-]+/|/\w\w/\w\w/(?=\w{60}/)|/\+f/\w{3}/"
    r"|(?<![a-zA-Z])(?i:commit(?:.id|.hash)?|rev(?:ision)?|checkout|sha\d*|md5)[\"' =:]{1,4})[0-9a-f]{7,128}\b",
    r"(?<![\w.])\d+\.[\d.]+(?:(?:a|b|rc|post|dev)\d+\.?)*\+[a-z0-9.]+",  # a version with a local part
    r"\b_Z(?:[NTLS]\w{0,4}?)?\d{1,2}[a-z_]\w+|undefined symbol: \w+",
    r"(?<![\w.%+-])[\w.]+-\d[\w.%+-]*\.whl\b",
    r"\b(?:GPU|MIG)-[0-9a-f-]{8,36}\b",
    r"(?<=://)pkgs\.dev\.azure\.com/[\w/-]+",  # feeds are named by UUIDs
    # A file's path. Other text with slashes may be the path of a URL, or base64.
    rf"(?<![^\s'\"(=\[])(?:{_FILE_PATH}[\w.+-]+\.(?:py|so|cu|cpp|cubin|json|safetensors|bin|pt|log|whl)\b"
    r"|(?:~|/(?:home|root|tmp|usr|opt|var|mnt|nix|scratch|workspace|dev/shm))/[\w.+/-]*)",
)
# The 175 most common pairs of letters in the words of Python source, by their first letter.
_COMMON_PAIRS = {
    "a": "bcdgilmnprst", "b": "aeilu", "c": "aehiklortu", "d": "aeiosu", "e": "acdefglmnprstvx", "f": "aefilor",
    "g": "eir", "h": "aeio", "i": "abcdefglmnoprstvz", "k": "e", "l": "aeilostuy", "m": "aeiopu", "n": "acdefgiost",
    "o": "cdlmnoprstuvw", "p": "aeiloprt", "q": "u", "r": "acdegimorst", "s": "acehiopstu", "t": "acehilorstuy",
    "u": "belmnprst", "v": "aei", "w": "ai", "z": "e",
}  # fmt: skip


def is_secret_name(name: str) -> bool:
    """Whether a variable, option or key of this name holds a credential."""
    return bool(re.search(_SECRET_NAME, name)) and not re.search(_NOT_SECRET_NAME, name)


def redact_url(url: str) -> str:
    """The URL without its user, password, query or access token."""
    return hide_keys(re.sub(_PATH_TOKEN, HIDDEN, re.sub(_QUERY, "", re.sub(_USERINFO, "", url))))


def redact(text: str) -> str:
    """The text without credentials in URLs, values of secret names, or anything that looks like a key."""
    text = re.sub(_URL, lambda url: redact_url(url[0]), text)
    text = re.sub(_USERINFO_WITHOUT_SCHEME, "", text) if "@" in text else text
    kept, position = [], 0
    for named in re.finditer(_NAME_BEFORE_VALUE, text):
        if named.start() < position or not is_secret_name(named[1] or named[2]):
            continue
        if value := re.compile(_VALUE).match(text, named.end()):
            kept += [text[position : value.start()], HIDDEN]
            position = value.end()
    text = "".join(kept) + text[position:]
    return hide_keys(re.sub(rf"({_BEFORE_PASSWORD})[^\s'\"]+", rf"\1{HIDDEN}", text) if " " in text else text)


def hide_keys(text: str) -> str:
    """Hides long random strings. Versions, commit ids, symbols and file paths stay."""
    if not re.search(_POSSIBLE_KEY, text):
        return text
    text = re.sub(_KNOWN_TOKEN, HIDDEN, text)
    if _hide_random(text) == text:
        return text
    pieces = re.split(f"({'|'.join(_PUBLIC_TEXT)})", text)
    pieces[::2] = map(_hide_random, pieces[::2])
    return "".join(pieces)


def _hide_random(text: str) -> str:
    return re.sub(_POSSIBLE_KEY, lambda candidate: _hide_between_words(candidate[0]), text)


@functools.lru_cache(maxsize=4096)  # scripts repeat the same paths and models
def _hide_between_words(candidate: str) -> str:
    runs = itertools.groupby(re.findall(r"[^\W_]*[\W_]?", candidate), key=_is_word)
    return "".join(_hide_run("".join(run)) for _, run in runs)


@functools.lru_cache(maxsize=4096)
def _is_word(part: str) -> bool:
    shape = r"(?:[A-Z]?[a-z]{3,}(?:[A-Z][a-z]+)*|[A-Z]{4,})\d*[\W_]?"
    return re.fullmatch(shape, part) is not None and _score_randomness(part) < -2


def _hide_run(run: str) -> str:
    """`run` is letters and digits with separators. In base64, the separators are part of the key."""
    if len(run) < _MIN_KEY_LENGTH:
        return run
    cases = sorted((len(re.findall("[a-z]", run)), len(re.findall("[A-Z]", run))))
    is_model = re.search(r"-(?:\dx)?\d+[Bb](?![^\W_])", run)  # such as Qwen3-235B-A22B-AWQ
    if (
        len(run) >= 22
        and not is_model
        and 5 * cases[0] > cases[1]
        and _score_randomness(run) >= max(0, 40 - len(run)) / 4
    ):
        return re.sub(r"[^\W_](?:.*[^\W_])?", HIDDEN, run)

    def hide_if_random(part: re.Match[str]) -> str:
        # A short string needs more evidence, because abbreviations also hold rare pairs.
        is_random = _score_randomness(part[0]) >= max(0, 2 * (20 - len(part[0])))
        return HIDDEN if is_random and not re.fullmatch(r"\d+|0x[0-9a-f]{1,16}", part[0]) else part[0]

    return re.sub(rf"[^\W_]{{{_MIN_KEY_LENGTH},}}", hide_if_random, re.sub(_HEX_KEY, HIDDEN, run))


def _score_randomness(text: str) -> int:
    """The number of neighbouring characters that are rare in words, minus the number that are common."""
    score = -3 * len(re.findall("[A-Z][a-z]?[aeiouy][a-z]", text))  # the words of a class's name
    for first, second in itertools.pairwise(text):
        if (first + second).isalnum() and not (first + second).isdigit():
            is_common = second.lower() in _COMMON_PAIRS.get(first.lower(), "")
            score += -1 if is_common and not (first.islower() and second.isupper()) else 1
    return score
