"""Which Python the user means, and where it looks for packages."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envdoctor.cache import cached
from envdoctor.errors import InputError
from envdoctor.system.files import list_folder, read_optional, read_stamp, which
from envdoctor.system.local_venv import LOCAL_VENV, list_venv_sites, read_venv_version, was_venv_made_here

_DEADLINE_SECONDS = 60
# The .pth files of setuptools, virtualenv and editable installs run code that does not change sys.path.
_HARMLESS_PTH = r"distutils-precedence\.pth|_virtualenv\.pth|__editable__.*|.*-nspkg\.pth|.*coverage\.pth"
_MARK = "envdoctor:"  # .pth files and wrapper scripts print too

# Runs in the inspected Python, however old. The current folder leaves sys.path before anything is imported.
_QUESTION = f"""
import sys
sys.path[:] = [folder for folder in sys.path if folder]
if sys.version_info < (3, 8):
    sys.exit("it is Python %d.%d, and only 3.8 or later can be inspected" % sys.version_info[:2])
import os, platform, site
own = sys.implementation.version
print("\\n{_MARK}" + ascii(dict(
    executable=sys.executable,
    version="%d.%d.%d" % sys.version_info[:3],
    abiflags=getattr(sys, "abiflags", ""),
    folders=tuple(sys.path),
    sites=tuple(site.getsitepackages() + [site.getusersitepackages()]),
    markers=dict(
        implementation_name=sys.implementation.name,
        implementation_version="%d.%d.%d" % own[:3] + ("" if own[3] == "final" else own[3][0] + str(own[4])),
        os_name=os.name,
        platform_machine=platform.machine(),
        platform_python_implementation=platform.python_implementation(),
        platform_release=platform.release(),
        platform_system=platform.system(),
        platform_version=platform.version(),
        python_full_version=platform.python_version(),
        python_version="%d.%d" % sys.version_info[:2],
        sys_platform=sys.platform,
    ),
)))
"""


class Interpreter(NamedTuple):
    path: str  # as it was found
    executable: str  # another file if `path` is a wrapper
    version: str
    abiflags: str
    folders: tuple[str, ...]  # sys.path, without the current folder
    sites: tuple[str, ...]  # the site-packages folders, whether or not they exist
    markers: Mapping[str, str]


def find_python(explicit: str | None = None) -> str:
    """A Python that may be run: the named one, or else that of the activated environment, ./.venv or PATH."""
    python, is_chosen = _locate_python(explicit)
    if not is_chosen and not was_venv_made_here():
        cause = f"it was not created here, so it is not run. If you trust it, pass --python {LOCAL_VENV}"
        raise InputError(cause, LOCAL_VENV)
    return python


def find_interpreter(explicit: str | None = None) -> Interpreter:
    """Describes the same Python as `find_python`, and runs it only if the user chose it."""
    python, is_chosen = _locate_python(explicit)
    return inspect_interpreter(python) if is_chosen else _read_local_venv(python)


def _locate_python(explicit: str | None) -> tuple[str, bool]:
    """Its path, and whether the user chose it: by name, by activating it, or through PATH."""
    names = ("python", "python3") if not explicit else () if os.path.dirname(explicit) else (explicit,)
    on_path = [path for name in names if (path := which(name, os.environ.get("PATH", os.defpath)))]
    local = _list_pythons(LOCAL_VENV) if not explicit and read_venv_version() else []
    if explicit:
        places = [*on_path, os.path.expanduser(explicit), *_list_pythons(os.path.expanduser(explicit))]
    else:
        venv, conda = (_list_pythons(os.environ.get(name)) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
        is_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"  # conda activates it in every shell
        places = [*venv, *(local + conda if is_base else conda + local), *on_path]
    if python := next(filter(os.path.isfile, places), None):
        return os.path.abspath(python), python not in local
    if explicit:
        raise InputError("no such Python interpreter or environment", explicit)
    raise InputError("no Python environment found: activate one, or name it with --python")


def _list_pythons(prefix: str | None) -> list[str]:
    places = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
    return [os.path.join(prefix, place) for place in places] if prefix else []


def _read_local_venv(python: str) -> Interpreter:
    from packaging.markers import default_environment

    version = read_venv_version() or ""
    sites = list_venv_sites(version)
    folders = [folder for site in sites for folder in (site, *_read_pth_files(site)[0])]
    markers = {name: str(value) for name, value in default_environment().items()}
    markers |= dict.fromkeys(("python_full_version", "implementation_version"), version)
    markers["python_version"] = ".".join(version.split(".")[:2])
    abiflags = "t" * any(site.endswith("t/site-packages") for site in sites)
    return Interpreter(python, python, version, abiflags, _add_pythonpath(folders), tuple(sites), markers)


def inspect_interpreter(python: str) -> Interpreter:
    """Runs this Python, unless nothing that decides its sys.path has changed since it last ran."""
    ask = functools.cache(lambda: _ask(python))
    config = os.path.join(os.path.dirname(os.path.dirname(python)), "pyvenv.cfg")
    variables = sorted(item for item in os.environ.items() if item[0] not in ("_", "OLDPWD", "SHLVL"))
    key = read_stamp(python), read_stamp(config), variables, os.uname() if hasattr(os, "uname") else None
    # The files that extend sys.path are known only after the interpreter has said where its sites are.
    first = cached(f"sites {python}", key, ask)
    extensions = [(os.path.isdir(site), *_read_pth_files(site)) for site in first.sites]
    is_wrapper = read_stamp(first.executable) != read_stamp(python)  # pyenv's may choose another Python
    if is_wrapper or any(runs_code for *_, runs_code in extensions):
        interpreter = ask()
    else:
        interpreter = cached(f"interpreter {python}", (key, extensions), ask)
    return interpreter._replace(folders=_add_pythonpath(interpreter.folders))


def _add_pythonpath(folders: Sequence[str]) -> tuple[str, ...]:
    added = (part for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part not in ("", "."))
    return tuple(dict.fromkeys([*map(os.path.abspath, added), *folders]))


def _read_pth_files(site: str) -> tuple[list[str], bool]:
    """The folders that they name, and whether code runs at startup that may add others."""
    folders, runs_code = [], False
    for name in list_folder(site):
        runs_code |= name.startswith(("sitecustomize", "usercustomize"))
        for line in read_optional(os.path.join(site, name)).splitlines() if name.endswith(".pth") else ():
            if line.startswith(("import ", "import\t")):
                runs_code |= not re.fullmatch(_HARMLESS_PTH, name)
                folders += re.findall(r"""(?:addsitedir|path\.append)\(["']([^"']+)["']\)""", line)
            elif line.strip():
                folders.append(os.path.normpath(os.path.join(site, line.rstrip())))
    return list(filter(os.path.exists, folders)), runs_code


def _ask(python: str) -> Interpreter:
    import ast
    import subprocess

    # PYTHONPATH is applied afterwards, as it would let a project's sitecustomize.py or platform.py run.
    environ = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONINSPECT")
    }
    try:
        child = subprocess.Popen(
            [python, "-c", _QUESTION],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
    except OSError as error:
        raise InputError(f"cannot run this Python: {error.strerror}", python) from None
    with child:
        try:
            # Reading the packages needs this, and it loads in about the time that the child takes to start.
            import packaging.requirements  # noqa: F401

            output, errors = child.communicate(timeout=_DEADLINE_SECONDS)
        except subprocess.TimeoutExpired:
            raise InputError(f"this Python did not start within {_DEADLINE_SECONDS} s", python) from None
        finally:
            child.kill()
    for line in output.splitlines():
        if line.startswith(_MARK):
            return Interpreter(python, **ast.literal_eval(line.removeprefix(_MARK)))
    cause = errors.strip().rpartition("\n")[2][:200] or "it is not a Python interpreter"
    raise InputError(f"cannot be inspected: {cause}", python)
