"""Runs each snippet of code_sample.py in this interpreter's stack, and says whether its API breaks."""

import importlib.util
import json
import os
import re
import signal
import sys
import warnings
from pathlib import Path
from unittest.mock import MagicMock

BINDING = (
    r"unexpected keyword argument|positional argument|required (keyword-only )?argument|takes no \w* ?arg"
)


def judge_lookup(error, root, text):
    """A failure to load some other package says nothing about the name that the snippet asks for."""
    missing = re.search(r"(?:No module named|cannot import name|has no attribute) '?([\w.]+)", str(error))
    is_asked = missing and re.search(rf"\b{re.escape(missing[1])}\b", text)
    is_own = not isinstance(error, ModuleNotFoundError) or (missing and missing[1].startswith(root))
    return "breaks" if isinstance(error, ImportError | AttributeError) and is_asked and is_own else "unknown"


def call_in_child(call, names):
    """Placeholders make most calls fail later. Only an error about the call's own arguments is a break."""
    reader, writer = os.pipe()
    if not os.fork():
        signal.alarm(120)
        result = "works", ""
        try:
            try:
                eval(call, names)
            except ValueError:  # A decorator may refuse the placeholder before Python binds the arguments.
                eval(call, names | {"x": "a/b"})
        except BaseException as error:
            keyword = re.search(r"unexpected keyword argument '(\w+)'", str(error), re.I)
            frames, last = [], error.__traceback__
            while last:
                frames, last = [*frames, last.tb_frame.f_code.co_name], last.tb_next
            is_direct = all(re.search("^<|wrap|inner|call_in_child|decorat", name) for name in frames)
            if isinstance(error, TypeError) and re.search(BINDING, str(error), re.I):
                if f"{keyword[1]}=" in call if keyword else is_direct:
                    result = "breaks", str(error)
        os.write(writer, json.dumps(result).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    os.wait()
    return json.loads(answer) if answer else ("unknown", "the call did not end")


def run(root, statement, call):
    if not importlib.util.find_spec(root):
        return "unknown", "not installed"
    names = {"x": MagicMock()}
    try:
        exec(statement, names)
        eval(call.partition("(")[0] or "x", names)
    except BaseException as error:
        return judge_lookup(error, root, f"{statement} {call}"), repr(error)
    return call_in_child(call, names) if call else ("works", "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=os.getcwd(), OMP_NUM_THREADS="1")
    sample = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: run(*each) for name, each in sample.items()}))
    os._exit(0)
