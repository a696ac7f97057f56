"""Finds the commands in Markdown or reStructuredText, and what the text around them says of them."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from envdoctor.inputs.aliases import names_other_accelerator
from envdoctor.inputs.kinds import may_install

# Other lines are never parsed: they may be Python, output, or commands with placeholders.
_COMMAND = re.compile(
    r"(?:[A-Z_]+=\S* +|sudo +)*(?:\S*pip[\d.]* +(?:-\S+ +)*(?:un)?install"
    r"|\S*python[\d.]* +(?:-m +(?:pip|venv|uv)|setup\.py)"
    r"|uv (?:pip|venv|sync|add|python)|(?:conda|mamba|micromamba) (?:create|env|install|activate)|virtualenv"
    r"|git (?:clone|checkout|switch|reset)"
    r"|poetry (?:install|sync)|cd|export|(?:source|\.) +\S*activate|sed -i"
    r"|docker (?:pull|run)"
    r"|(?:(?:bash|sh|source) +)?\S*(?:install|setup|env)[^/\s]*\.sh)(?!\S)|[A-Z_]+=\S*$"
)
_LAUNCH = re.compile(
    r"(?:\w+=\S* +(?:\\\n\s*)?|nohup +|(?:uv|poetry) run +)*"
    r"(?:python[\d.]*|torchrun|accelerate launch|deepspeed|swift|llamafactory-cli|trl|cd|export)(?!\S)"
    r"|uv run +\S+\.py|\w+=\S*$"
)
_BARE_COMMAND = re.compile(r"(pip3? install -|conda create -|python3? (-m |\S+\.py\b))[^`]*$")  # in no block
_CREATE = re.compile(r"(conda|mamba|micromamba) create ")
_PROMPT = re.compile(r"\s*(?:>\s*)*(?:\([\w.-]+\) *)?(?:[$!%] *)?")
_FENCE = re.compile(r"[\s>*-]*(?:```|~~~)~*([^`]*)$")
_INSTALL_TITLE = r"install|set(ting)?[ -]?up|environment|requirement|dependenc|prerequisite|安装|环境|依赖"
_START_TITLE = r"quick ?start|get(ting)? started|prepar|^\W*(step|option)\b|快速"
# Leaving out a needed step gives false errors, so only clear wording makes a step optional.
_OPTIONAL = (
    r"(?i)\boptional(ly)?\b(?! dep)|alternativ|\b(option|method) *[\dA-C]\b|^\W*or\b|otherwise|nightly"
    r"|\bif \w+ is not (already |yet )?installed via"
    r"|\b(for|to) (local |core )?develop|(^\W*|\. )if you(?!r| (do not|don't|have not|haven't))"
    r"|you (can|may|could) also|^\W*to use the latest|可选|或者|如果|方[式法案] *[一二三四\d]"
)
_OPTIONAL_REMARK = (
    r"(?i)\W*(optional|alternativ|(option|method) *\d|or\b(?! you)|if (you|still|(it|this|that) fail)"
    r"|可选|或者|如果)"
)
_OPTIONAL_TITLE = (
    r"(?i)^(?!\W*step \d).*\b(using|via|with|from) +(uv|pip|pypi|conda|poetry|source)|docker|upgrad"
    r"|\bmanual(ly)? (install|set)|源码|troubleshoot|\b(common|known)\b.*\b(issue|problem|error)|常见问题"
)
_TRAINING = r"(?i)train|fine-?_?tun|(?<![a-z])(sft|dpo|ppo|grpo|rl|rlhf)(?![a-z])|微调|训练"
_SIDE_TASK = (
    r"(?i)(?<![a-z])(eval|infer|demo|deploy|benchmark|faq|troubleshoot|contribut|gradio|web_?ui|retriever"
    r"|(tests?|testing|serv(e|er|ing)|issues?|legacy|archived?)(?![a-z]))|推理|模型服务|评测|评估|常见问题"
    r"|(?<!环境|快速|安装)部署"  # "deploy", which after these words means "set up"
    r"|^\W*(latest |recent |what.s )?(news?|updates?|change ?log|to-?dos?|新闻|更新日志)\W*$"
)
_ABOUT_RESULTS = r"(?i)(?<![a-z])(plot|visuali[sz]e)_"  # as in plot_training.py
_OTHER_SYSTEM = r"(?i)\b(mac ?(os)?|windows|apple silicon|cpu[- ]only|for cpu)\b"
_TORCH = r"\W{0,3}(?:py)?torch\b(?:\]\(\S+\))?(?:[ `*=]*(?:version )?v?(\d\.\d+\.\d)(?![\w+]| or))?"
_ASKS_FOR_TORCH = rf"(?i)(?<!also )(?:\binstall |安装){_TORCH}|\bsure (?:that |you have )?{_TORCH}.*installed"
_OTHER_STEPS = (
    r"(?i)\b(refer to|follow|by following)\b( the\s+)?"
    r"(.*\]\(.*\b(set ?up|install)|.*\b(instruction|set ?up|install).*\]\()"
)
_AT_TOP = r"(?i)\b(root (dir|folder|of)|(project|repo|repository) root)|根目录"
_MAX_LINES_APART = 15

Task = Literal["", "training", "side"]
_Text = tuple[str, int]  # with its line


class Snippet(NamedTuple):
    """One command line, with its continuations."""

    text: str
    line: int
    section: int  # headings about installing that follow each other count as one section
    is_install_section: bool
    option: int  # the line of the text that makes it optional or an alternative; 0 if there is none
    task: Task
    is_inline: bool = False
    is_hosted: bool = False  # it is for a notebook's host, which has packages of its own
    starts_at_top: bool = False  # the text before it says to go to the repository's top folder


@functools.lru_cache(maxsize=4096)
def is_side_task(name: str) -> bool:
    """Whether a path or the name of an environment is about something else than training, such as evaluation."""
    return _find_task(name.split("/")) == "side"


def is_training(name: str) -> bool:
    return _find_task([name]) == "training"


def _find_task(titles: Sequence[str]) -> Task:
    """The innermost title decides that names one."""
    for title in reversed(titles):
        if re.search(_ABOUT_RESULTS, title):
            return "side"
        if re.search(_TRAINING, title):
            return "training"
        if re.search(_SIDE_TASK, title):
            return "side"
    return ""


def split_side_tasks(text: str, is_rst: bool) -> tuple[str, str]:
    """The text without the sections about side tasks, and those sections. Drawings of the file tree are left out."""
    outline, in_fence = _Outline(), False
    parts: tuple[list[str], list[str]] = [], []
    for number, line, title_level in _split_lines(text, is_rst):
        in_fence = _is_in_fence(line, in_fence)
        if title_level and not in_fence:
            outline.enter(title_level, line, number)
        if not re.search("[├└│]|[|`]-- ", line):
            parts[outline.task == "side"].append(f"{line}\n")
    return "".join(parts[0]), "".join(parts[1])


def _is_in_fence(line: str, was_in_fence: bool) -> bool:
    """A fence that names a language opens a block, even if the author never closed the last one."""
    fence = _FENCE.match(line)
    return was_in_fence if fence is None else not was_in_fence or fence[1].strip().isalpha()


def find_list_items(text: str) -> list[_Text]:
    """The lines under the headings about installing, without their bullets and emphasis."""
    outline, in_fence, items = _Outline(), False, []
    for number, line, title_level in _split_lines(text, False):
        in_fence = _is_in_fence(line, in_fence)
        if title_level and not in_fence:
            outline.enter(title_level, line, number)
        elif outline.is_install and outline.task != "side":
            items.append((re.sub(r"^\s*[-+]|[`*]|\s#.*", "", line).strip(), number))
    return items


def find_launches(text: str, is_rst: bool) -> list[Snippet]:
    """Those in code blocks. A command within a sentence is seldom complete."""
    found = [each for each in _scan(text, is_rst, _LAUNCH) if each.task != "side" and not each.is_inline]
    # A further environment with commands that do not train is there for some tool.
    for made in list(_scan(text, is_rst, _CREATE))[1:] if found and text.count(" create ") > 1 else ():
        inside = [each for each in found if each.section == made.section and each.line > made.line]
        if not any(re.search(_TRAINING, each.text) for each in inside):
            found = [each for each in found if each not in inside]
    return [each for each in found if not _starts_side_task(each.text)]


def _starts_side_task(command: str) -> bool:
    program = re.search(r"(\S+\.py)\b|-m +(\S+)", command)
    is_side = program is not None and is_side_task(program[1] or program[2].replace(".", "/"))
    return is_side and not re.search(_TRAINING, command)


def find_installs(text: str, is_rst: bool) -> list[Snippet]:
    """A command within a sentence counts under a heading about installing, or if there is no other."""
    found = list(_scan(text, is_rst, _COMMAND))
    shown = [each for each in found if each.is_install_section or not each.is_inline]
    shown = shown if any(may_install(each.text) for each in shown) else found
    local = [each for each in shown if not each.is_hosted]
    if any(may_install(each.text) for each in local):
        shown = local
    elif hosted := next((each for each in shown if each.is_hosted), None):
        return [
            hosted._replace(text="docker pull"),
            *shown,
        ]  # The host's packages are as unknown as an image's.
    if not any(re.search(r"install.*torch", each.text, re.S) for each in shown):
        shown = sorted([*_find_torch_step(text, shown), *shown], key=lambda each: each.line)
    return [*_find_earlier_steps(text, shown), *shown]


def _find_earlier_steps(text: str, commands: list[Snippet]) -> Iterator[Snippet]:
    """A link to other steps before the first command leaves the environment as unknown as an image's."""
    if commands and commands[0].is_install_section and "pip" in commands[0].text:
        before = "\n".join(text.split("\n")[: commands[0].line - 1][-_MAX_LINES_APART:]).rpartition("\n#")[2]
        if re.search(_OTHER_STEPS, before) and not re.search(r"(?i)torch|cuda|conda|\buv\b|poetry", before):
            yield commands[0]._replace(text="docker pull")


def _find_torch_step(text: str, commands: list[Snippet]) -> Iterator[Snippet]:
    """Many guides ask for torch in words, because its command depends on the machine."""
    for asked in re.finditer(_ASKS_FOR_TORCH, text):
        line = text.count("\n", 0, asked.start()) + 1
        later = next((each for each in commands if each.line > line and "pip" in each.text), None)
        if later and later.is_install_section and later.line < line + _MAX_LINES_APART:
            version = asked[1] or asked[2]
            yield later._replace(text=f"pip install torch=={version}" if version else "pip install torch")
            return


def _scan(text: str, is_rst: bool, command: re.Pattern[str]) -> Iterator[Snippet]:
    outline, in_fence, lead, remark, remark_line = _Outline(), False, ("", 0), "", 0
    for number, line, title_level in _split_lines(text, is_rst):
        code = _PROMPT.sub("", line, count=1)
        if not in_fence and (tags := re.findall(r"<summary>(.*?)</summary>|</details>", line)):
            outline.summary = tags[-1], number
        is_code = in_fence or line.startswith(("    ", "\t") + ("  ",) * is_rst) or _BARE_COMMAND.match(line)
        if _FENCE.match(line):
            in_fence, remark = _is_in_fence(line, in_fence), ""
            lead = lead if in_fence else ("", 0)
        elif title_level and not in_fence:
            outline.enter(title_level, line, number)
            lead = "", 0
        elif is_code and (code.startswith("#") or not code):
            remark, remark_line = code, number
        elif is_code and command.match(code):
            remarks = [(remark, remark_line), (code.partition(" #")[2], number)]
            placed = outline.place(code, number, lead, remarks)
            is_cell = line.lstrip().startswith(("!", "%"))
            yield from (each._replace(is_hosted=True) if is_cell else each for each in placed)
        elif not in_fence and code and not code.startswith(".. "):
            lead, remark = (line, number), ""
            for inline in re.finditer(r"`+([^`]+)`", line):
                if command.match(inline[1]) and not re.search(r"\[[A-Z]+ ", inline[1]):  # a placeholder
                    placed = outline.place(inline[1], number, (line[: inline.start()], number), [])
                    yield from (each._replace(is_inline=True) for each in placed)


@functools.lru_cache(maxsize=8)  # a page is searched for installs, for launches and for side tasks
def _split_lines(text: str, is_rst: bool) -> list[tuple[int, str, int]]:
    """Each line with its continuations, its number, and its level if it looks like a heading."""
    text = re.sub(
        r"(?s)<!--.*?(-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text.replace("\xa0", " ")
    )
    text = re.sub(r"(?m) \\[ \t]+(#.*)?$", r" \\", text)  # A reader removes a remark after a backslash.
    lines, number, found = re.split(r"\n(?<!\\\n)", text), 1, []
    for line, following in zip(lines, [*lines[1:], ""], strict=True):
        level = 0 if is_rst or not line.startswith("#") else len(line) - len(line.lstrip("#"))
        if line[:1].strip() and following[:3] in ("===", "---", "~~~", "^^^")[: 4 if is_rst else 2]:
            level = "=-~^".index(following[0]) + 1
        if not (is_rst and line.startswith("~~~")):
            found.append((number, line[:8000], level))
        number += line.count("\n") + 1
    return found


class _Outline:
    """The headings above the current line."""

    def __init__(self) -> None:
        self._titles: list[tuple[int, str, int]] = []
        self._first = sys.maxsize  # the line of the first heading
        self._section, self.is_install = 0, False
        self._last_line = 0  # of a command
        self.task: Task = ""
        self.summary: _Text = "", 0  # the title of the <details> block that the line is in

    def enter(self, level: int, title: str, line: int) -> None:
        self._titles = [*(each for each in self._titles if each[0] < level), (level, title, line)]
        # "Quick start" may hold the whole manual, so it does not count for the headings below it.
        is_install = re.search(_START_TITLE, title, re.I) or any(
            re.search(_INSTALL_TITLE, text, re.I) for _, text, _ in self._titles
        )
        self._section += not (is_install and self.is_install)
        self.is_install = bool(is_install)
        # The page's own title describes the whole project.
        self.task = _find_task(
            [text for level, text, number in self._titles if level > 1 or number > self._first]
        )
        self._first = min(self._first, line)

    def place(self, code: str, line: int, lead: _Text, remarks: list[_Text]) -> Iterator[Snippet]:
        """Leaves out a command that is meant for another kind of machine."""
        titles = [(text, number) for _, text, number in self._titles]
        for text, _ in (*titles, self.summary, lead, *remarks):
            is_other = re.search(_OTHER_SYSTEM, text) or names_other_accelerator(text)
            is_ours = r"(?i)linux|\bnot\b" + ("" if "Windows" in text else "|nvidia|cuda")
            if is_other and not re.search(is_ours, text):
                return
        options = [number for text, number in titles[1:] if re.search(_OPTIONAL_TITLE, text)]
        options += [number for text, number in (*titles[1:], lead) if re.search(_OPTIONAL, text)]
        options += [number for text, number in remarks if re.match(_OPTIONAL_REMARK, text)]
        is_hosted = any(re.search(r"(?i)\b(colab|kaggle)\b(?!.*local)", text) for text, _ in titles[1:][-1:])
        option = options[0] if options else 0
        at_top = lead[1] > self._last_line and re.search(_AT_TOP, lead[0]) is not None
        self._last_line = line
        yield Snippet(code, line, self._section, self.is_install, option, self.task, False, is_hosted, at_top)
