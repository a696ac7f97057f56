"""Installs training repositories in four ways, and imports each one's entry point on the CPU.

It needs the package index and about 30 GB, and it runs the repositories' code, in temporary copies.
Usage: python benchmarks/fixes.py CLONES RESULTS.json [METHOD...]
CLONES holds a clone named OWNER+NAME of each repository in fixes.toml. Results that exist are not measured again.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import tomli
from uv import find_uv_bin

METHODS = ("plain", "dated", "pin", "fix")
PYTHON = "3.11"
SAMPLE = 15
MIN_FREE_BYTES = 14 * 2**30
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled", "DO_NOT_TRACK": "1", "CUDA_VISIBLE_DEVICES": ""}
NEED_A_GPU = {"flash_attn", "flashinfer", "unsloth", "apex", "transformer_engine", "mamba_ssm", "torch_npu"}
FRAMEWORKS = {"transformers", "trl", "peft", "deepspeed", "vllm"}
NEEDS_URL = r"git\+|https?://|--(extra-)?index-url|--find-links|(?m:^-[fi] )"
NAMES_INDEX = r"index-url|find-links|\[\[(tool\.uv\.)?index\]\]|\bgit *="
# Only the imports at the top level run, because many scripts parse arguments or load a model there too.
# A statement between two imports may fail for lack of its data, its arguments or its launcher.
# Compiling takes most of an import's time, so equal files share their bytecode across environments.
# Some releases of triton ask for a GPU's driver when a kernel is defined, so they get a stand-in.
IMPORT = """
import _imp, ast, contextlib, hashlib, importlib.machinery, marshal, os, pathlib, sys, unittest.mock
def compile_once(loader, source, path, **_):
    saved = pathlib.Path(os.environ["BYTECODE"], hashlib.sha1(source).hexdigest())
    with contextlib.suppress(OSError, EOFError):
        _imp._fix_co_filename(code := marshal.loads(saved.read_bytes()), str(path))
        return code
    saved.write_bytes(marshal.dumps(code := compile(source, path, "exec", dont_inherit=True)))
    return code
importlib.machinery.SourceFileLoader.source_to_code, sys.dont_write_bytecode = compile_once, True
with contextlib.suppress(Exception):
    from triton.runtime.driver import driver
    driver.set_active(unittest.mock.MagicMock())
path = sys.argv[1]
sys.path, sys.argv = [*sys.argv[2:5], *sys.path, *sys.argv[5:]], [path]
tree = ast.parse(open(path, encoding="utf-8-sig").read())
last = max(n for n, node in enumerate(tree.body) if isinstance(node, (ast.Import, ast.ImportFrom)))
package = os.path.dirname(path).replace("/", ".")
names = {"__name__": "entry", "__file__": os.path.abspath(path), "__package__": package}
for node in tree.body[: last + 1]:
    is_import = isinstance(node, (ast.Import, ast.ImportFrom))
    with contextlib.suppress(*() if is_import else (OSError, NameError, KeyError, ValueError, SystemExit)):
        exec(compile(ast.Module([node], []), path, "exec"), names)
"""


def run(*command, cwd, env=None):
    """The error's last lines, or an empty string."""
    try:
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1800
        )
    except subprocess.TimeoutExpired:
        return "timed out"
    return (done.stderr.strip()[-1500:] or done.stdout[-1500:] or "failed") if done.returncode else ""


def list_import_folders(checkout, entry):
    """The script's own folder, and those that its users may put on PYTHONPATH. Only the first three hide packages."""
    above = [checkout / folder for folder in Path(entry).parents]
    return [above[0], checkout, checkout / "src", *above[1:-1]]


def list_imported(checkout, entry):
    """The modules that the script's top level imports, also through the repository's own files."""
    folders, files, modules = list_import_folders(checkout, entry), [checkout / entry], set()
    for file in files:
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, base = getattr(node, "level", 0), getattr(node, "module", "") or ""
                for parts in (f"{base}.{name.name}".strip(".").split(".") for name in node.names):
                    modules.add(parts[0])
                    for folder, length in product(
                        [file.parents[level - 1]] if level else folders, range(len(parts))
                    ):
                        stem = folder.joinpath(*parts[: length + 1])
                        own = (Path(f"{stem}.py"), stem / "__init__.py")
                        files += [path for path in own if path.is_file() and path not in files]
    return modules


def find_obstacle(checkout, requirements, entry):
    """Why a machine with no GPU, which reaches only the package index, cannot try this repository."""
    files = [checkout / requirements]
    for file in files:
        text = re.sub(r"(?m)(^|\s)#.*", "", file.read_text(errors="replace").replace("\0", ""))
        if re.search(NEEDS_URL, text):
            return "it needs a URL"
        included = (file.parent / name for name in re.findall(r"(?m)^-[rc] *(\S+)", text))
        files += [path for path in included if path.is_file() and path not in files]
    for folder, name in product(Path(requirements).parents, ("pyproject.toml", "uv.toml")):
        settings = checkout / folder / name
        if settings.is_file() and re.search(NAMES_INDEX, settings.read_text(errors="replace")):
            return "it needs a URL"
    try:
        imported = list_imported(checkout, entry)
    except SyntaxError:
        return "its code is not valid on this Python"
    if imported.isdisjoint(FRAMEWORKS):
        return "it imports no framework"
    needed = sorted(imported & NEED_A_GPU)
    if re.search(rb"(?m)^(from|import) google\.colab", (checkout / entry).read_bytes()):
        needed.append("google.colab")
    return f"it imports {needed[0]}" if needed else ""


def measure(clone, commit, requirements, entry, method, work):
    """The step that failed and its error, or "works"."""
    checkout, venv, uv = work / "checkout", work / "venv", find_uv_bin()
    subprocess.run(["git", "clone", "-q", "--shared", "--no-checkout", clone, checkout], check=True)
    run("git", "checkout", "-q", commit, cwd=checkout)  # a mirror may lack its largest files
    if obstacle := find_obstacle(checkout, requirements, entry):
        return "left out", obstacle
    (work / "excludes.txt").write_text("flash-attn\n")  # it cannot be built without a GPU's toolkit
    flags, envdoctor = ["--excludes", work / "excludes.txt"], [sys.executable, "-m", "envdoctor"]
    if method == "dated":
        date = subprocess.check_output(["git", "log", "-1", "--format=%cI", commit], cwd=checkout, text=True)
        flags.append(f"--exclude-newer={date.strip()}")
    elif method == "fix":
        run(*envdoctor, "check", ".", "--fix", "--python-version", PYTHON, cwd=checkout)
        if not run("git", "diff", "--quiet", "--", requirements, cwd=checkout):
            return "unchanged", ""
    elif method == "pin":
        target = ("--python-version", PYTHON, "--gpu", "A100", "-o", "pinned.txt")
        if error := run(*envdoctor, "pin", "-r", requirements, *target, cwd=checkout):
            return "pin", error
        requirements = "pinned.txt"
        lines = (checkout / requirements).read_text().splitlines(keepends=True)
        (checkout / requirements).write_text("".join(x for x in lines if not x.startswith("flash-attn")))
        if find_obstacle(checkout, requirements, entry):
            return "install", "the pins need a URL"
    subprocess.run([uv, "venv", "-q", "--python", PYTHON, venv], check=True, capture_output=True)
    if error := run(uv, "pip", "install", "-q", "--python", venv, "-r", requirements, *flags, cwd=checkout):
        return "install", error
    environment = {"PATH": f"{venv}/bin:/usr/bin:/bin", "HOME": str(work / "home"), **OFFLINE}
    for folder in ("home", "bytecode"):
        (work / folder).mkdir(exist_ok=True)
    environment["BYTECODE"] = str(work / "bytecode")
    folders = list_import_folders(checkout, entry)
    error = run(venv / "bin/python", "-c", IMPORT, entry, *folders, cwd=checkout, env=environment)
    return "import" if error else "works", error


def is_broken(results):
    return results["plain"][0] not in ("works", "left out")


def main(clones, results_path, *methods):
    repositories = tomli.loads(Path(__file__).with_suffix(".toml").read_text())
    results = json.loads(Path(results_path).read_text()) if os.path.exists(results_path) else {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for number, (name, (commit, requirements, entry)) in enumerate(repositories.items()):
            if sum(map(is_broken, (results[each] for each in list(repositories)[:number]))) == SAMPLE:
                break
            own = results.setdefault(name, {})
            for method in ("plain", *(methods or METHODS)):
                if method in own or ("plain" in own and not is_broken(own)):
                    continue
                if shutil.disk_usage(work).free < MIN_FREE_BYTES:
                    sys.exit("The disk is nearly full.")
                clone = Path(clones, name.replace("/", "+"))
                own[method] = measure(clone, commit, requirements, entry, method, work)
                for made in ("checkout", "venv", "home"):
                    shutil.rmtree(work / made, ignore_errors=True)
                Path(results_path).write_text(json.dumps(results, indent=1))
            print(name, *(f"{method}={step}" for method, (step, _) in own.items()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else sys.exit(__doc__)
