"""Runs `envdoctor probe SCRIPT` on the cases of probe_trial.toml, and compares the findings with what each expects.

Usage: PROBE_PYTHON=... probe_trial.py [--jobs N] [OPTION...] [PATTERN...]

PROBE_PYTHON needs torch, transformers, accelerate, peft and datasets. Each release that a case names is installed
without its dependencies into a folder of its own, and put on PYTHONPATH.
"""

import argparse
import json
import os
import re
import shutil
import string
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import tomli

TABLE = tomli.loads(Path(__file__).with_suffix(".toml").read_text())
PYTHON = os.environ.get("PROBE_PYTHON", sys.executable)


def list_releases(case):
    """A name without a version stands for a set of releases. A later release replaces an earlier one."""
    specs = [
        each for word in case.get("stack", "").split() for each in TABLE["stacks"].get(word, word).split()
    ]
    return list({spec.partition("==")[0]: spec for spec in specs}.values())


def install(spec, folder):
    if not (folder / spec).exists():
        command = ["uv", "pip", "install", "-q", "--no-deps", "--compile-bytecode", "-p", PYTHON]
        subprocess.run([*command, "--target", folder / spec, spec], check=True)


def copy_without_rules(folder):
    """A copy of the project that has no known fault: only the rules that give words to an observation."""
    for name in ("envdoctor", "matrix"):
        shutil.copytree(Path(__file__).parent.parent / name, folder / name)
    for path in (folder / "matrix/rules").glob("*/*.toml"):
        if not tomli.loads(path.read_text()).get("derived"):
            path.unlink()


def describe_model(name, releases):
    """The files of a model's folder, without weights. The tokenizer has bytes, and one of trl's chat templates."""
    model = TABLE["models"][name]
    template = (releases / TABLE["templates"] / f"trl/chat_templates/{model['template']}.jinja").read_text()
    named = {key: model[key] for key in ("bos_token", "eos_token", "pad_token") if key in model}
    special = sorted(
        {*named.values(), *re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>|</?think>|<\w+_of_turn>", template)}
    )
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    names = [*map(chr, printable), *map(chr, range(256, 512 - len(printable))), *special]
    ids = {token: at for at, token in enumerate(names)}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytes_only = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {"version": "1.0", "pre_tokenizer": bytes_only, "decoder": bytes_only}
    tokenizer["added_tokens"] = [
        {"id": ids[each], "content": each, "special": True, **plain} for each in special
    ]
    tokenizer["model"] = {"type": "BPE", "vocab": ids, "merges": []}
    if start := named.get("bos_token"):
        parts = [{"SpecialToken": {"id": start, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        tokens = {start: {"id": start, "ids": [ids[start]], "tokens": [start]}}
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": parts,
            "pair": parts,
            "special_tokens": tokens,
        }
    settings = {
        "tokenizer_class": model.get("tokenizer_class", "PreTrainedTokenizerFast"),
        "chat_template": template,
    }
    files = {
        "config": model["config"],
        "generation_config": {
            "eos_token_id": [ids[each] for each in model.get("ends", [named["eos_token"]])]
        },
        "tokenizer_config": settings | named,
        "tokenizer": tokenizer,
    }
    return {f"{name}/{file}.json": json.dumps(content) for file, content in files.items()}


def run_case(name, case, args):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        script = string.Template(case["script"] + " $sizes").substitute(TABLE["words"])
        model = describe_model(case["model"], args.releases) if "model" in case else {}
        for path, text in {**TABLE["files"], **model, "train.sh": script, **case.get("files", {})}.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
        if "plant" in case:
            (folder / "site").mkdir()
            plants = (PLANT.format(**TABLE["plants"][name]) for name in case["plant"].split())
            (folder / "site/sitecustomize.py").write_text("".join(plants))
        paths = [folder / "site", args.project, *(args.releases / spec for spec in list_releases(case))]
        environ = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([*map(str, paths), os.environ.get("PYTHONPATH", "")]),
        }
        command = [
            sys.executable,
            "-m",
            "envdoctor",
            "probe",
            "train.sh",
            "--python",
            PYTHON,
            "--format",
            "json",
        ]
        command += ["--skip", "attention", *(f"--skip={name}" for name in args.skip)]
        command += [f"--timeout={args.timeout}"] if args.timeout else []
        started = time.monotonic()
        result = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    report = json.loads(
        result.stdout or json.dumps({"findings": [], "checked": [], "unchecked": [result.stderr]})
    )
    found = [finding for finding in report["findings"] if finding["severity"] != "note"]
    measured = [line for line in report["checked"] if ", a tiny " in line]
    if "expect" in case:
        passed = any(re.search(case["expect"], f"{each['rule']} {each['message']}") for each in found)
    else:
        passed = bool(measured) and not found
    seconds = round(time.monotonic() - started)
    lines = [f"{'ok  ' if passed else 'MISS'} {name}, {seconds} s", *measured]
    lines += [
        f"{each['severity']}[{each['rule']}] {each['message']}. {each['cause']}"
        for each in report["findings"]
    ]
    lines += [
        f"unchecked: {gap}" for gap in report["unchecked"] if not re.search("own code|over Gloo", str(gap))
    ]
    print("\n    ".join(lines), flush=True)
    return {"name": name, "passed": passed, "seconds": seconds, "report": report, "progress": result.stderr}


# Changes a module as it is imported, as an edit of the installed file would.
PLANT = """
import importlib.machinery as machinery
def load_and_plant(loader, module, load=machinery.SourceFileLoader.exec_module):
    load(loader, module)
    if module.__name__ == {module!r}:
        exec({code!r}, vars(module))
machinery.SourceFileLoader.exec_module = load_and_plant
"""


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("patterns", nargs="*", default=["^planted"])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--skip", action="append", default=[], help="as for probe")
    parser.add_argument("--timeout", help="as for probe; raise it on a busy machine")
    parser.add_argument("--releases", type=Path, default=Path(tempfile.gettempdir(), "envdoctor-releases"))
    parser.add_argument("--json", type=Path, help="add each case's whole report to this file")
    parser.add_argument("--no-rules", action="store_true", help="switch the matrix's known faults off")
    args = parser.parse_args()
    cases = {
        name: case for each in args.patterns for name, case in TABLE["cases"].items() if re.search(each, name)
    }
    for spec in {spec for case in cases.values() for spec in list_releases(case)} | {TABLE["templates"]}:
        install(spec, args.releases)
    results = []
    with tempfile.TemporaryDirectory() as args.project, ThreadPoolExecutor(args.jobs) as pool:
        if args.no_rules:
            copy_without_rules(Path(args.project))
        for future in as_completed([pool.submit(run_case, *each, args) for each in cases.items()]):
            result = future.result()
            results.append(result["passed"])
            if args.json:
                with args.json.open("a") as file:
                    print(json.dumps(result), file=file)
    print(f"{sum(results)} of {len(results)} cases gave the expected result")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
