"""What to pin: from arguments, files or the active environment."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from envdoctor.commands.pin.corrections import correct_lines, is_gone
from envdoctor.commands.pin.flash_attn import RELEASES
from envdoctor.commands.pin.imports import find_imported_packages
from envdoctor.commands.pin.lines import BUILD_STEPS, OUR_COMMENT, list_file_options
from envdoctor.commands.pin.machine import select_build_facts
from envdoctor.commands.pin.mistyped import is_conda_export, read_mistyped
from envdoctor.commands.pin.repository import find_folder, find_root, read_job, read_stack
from envdoctor.commands.pin.types import PinRequest
from envdoctor.editing.requirements import RequirementsLine, read_statements
from envdoctor.errors import InputError
from envdoctor.git import read_last_commit_date
from envdoctor.inputs.ignores import read_inline_ignores
from envdoctor.inputs.kinds import classify_name
from envdoctor.inputs.requirements import combine_installs, parse_requirement
from envdoctor.inputs.text import reread_text, shown_path
from envdoctor.knowledge.catalog import PYTHONS
from envdoctor.knowledge.loader import Matrix
from envdoctor.knowledge.markers import applies
from envdoctor.knowledge.versions import is_development, public, series
from envdoctor.model.facts import Fact, Facts, Install, Package, Requirement, Unchecked
from envdoctor.model.keys import Key
from envdoctor.redaction import redact_url
from envdoctor.resolve.candidates import is_foreign, pinned_version
from envdoctor.resolve.corrections import Correction
from envdoctor.resolve.preferences import shift_date
from envdoctor.rules.builds import find_index_build
from envdoctor.rules.import_ranges import list_needed_ranges
from envdoctor.rules.infer import infer_hardware, platform_of
from envdoctor.target import apply_target

_INACTIVE_DAYS = 180
_USUAL_GLIBC = "2.35"  # Ubuntu 22.04, the base of most CUDA images
_PROJECT_FILES = ("requirements.in", "pyproject.toml")
_SOURCE_FILE_SUFFIXES = (".in", "pyproject.toml", "setup.py", "setup.cfg")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_CONDA_EXPORT_HEADER = "# This file may be used to create an environment"
_NEVER_PINNED = ("envdoctor", "pip", "nccl")  # "nccl" is a library, and not a package


def make_request(
    requirements: Sequence[str],
    files: Sequence[str],
    machine: Facts,
    stated: Facts,
    matrix: Matrix,
    *,
    python: str | None = None,
    upgrade: bool = False,
) -> PinRequest:
    environment = None
    if not files and (python or not requirements):
        from envdoctor.system.environment import read_environment

        environment = read_environment(python)
        if environment.packages.keys().isdisjoint(matrix.policy["main_packages"]):
            environment, files = None, [] if requirements else [_find_project_file()]
    described = [_read_file(path, machine.text(Key.PYTHON), matrix) for path in files]
    stacks = [facts for facts, _ in described]
    target = _choose_target(machine, stacks, stated, matrix)
    request = PinRequest(target, platform_of(target, matrix.policy["pythons"][0]), upgrade=upgrade)
    request = _add_repository(request, files, stacks, matrix, is_dated=not (upgrade or requirements))
    if environment:
        request = _add_installed(request, environment, matrix)
    for path, (facts, corrections) in zip(files, described, strict=True):
        if corrections is not None:
            request = request._replace(
                corrections=(*request.corrections, *corrections),
                unchecked=request.unchecked + facts.unchecked,
                has_conda_export=request.has_conda_export or is_conda_export(reread_text(path)),
            )
        request = _add_file(request, path, facts, matrix)
    request = _add_requirements(request, [parse_requirement(text) for text in requirements], matrix)
    if not (request.wanted or request.existing or request.verbatim):
        request = _add_imported(request, files[0], matrix)
    request = _add_code_ranges(_apply_overrides(_drop_unreadable(request)))
    return request._replace(
        existing={name: _guess_dependencies(p, request, matrix) for name, p in request.existing.items()}
    )


def _add_imported(request: PinRequest, path: str, matrix: Matrix) -> PinRequest:
    """Many repositories list no packages, but their training code shows what they need."""
    imported = find_imported_packages(request, ())
    if not imported:
        raise InputError("it holds no requirements, and no training code here imports a known package", path)
    request = request._replace(corrections=(*request.corrections, *imported.values()))
    return _add_requirements(request, [Requirement(name) for name in imported], matrix)


def _read_file(path: str, python: str | None, matrix: Matrix) -> tuple[Facts, list[Correction] | None]:
    """The stack and, if pip refuses the file, the lines that were read as they were meant."""
    is_list = classify_name(path) == "requirements" and os.path.isfile(path)
    try:
        # conda's export reads as a list of installed packages, but most of its names are not on the index.
        if not (is_list and _CONDA_EXPORT_HEADER in reread_text(path)):
            return read_stack(path, python, matrix), None
    except InputError as error:
        if os.path.isdir(path) and error.path and classify_name(error.path) == "requirements":
            read_mistyped(error.path, matrix)  # raises if the meaning of a line is not clear
            cause = f"{error.cause}. Pass this file with -r, and `pin` reads the line as it was meant"
            raise InputError(cause, error.path, error.line) from None
        if not is_list:
            raise
    return read_mistyped(path, matrix)


def _add_repository(
    request: PinRequest, files: Sequence[str], stacks: Sequence[Facts], matrix: Matrix, *, is_dated: bool
) -> PinRequest:
    """Code that nobody has changed for months was written for the releases of its own time."""
    folder = find_folder(files[0]) if files else ""
    request = request._replace(job=read_job(files, request.platform.python), project=folder)
    if not (is_dated and folder and find_root(folder)):
        return request
    lists = {os.path.abspath(one.origin.path) for each in stacks for one in each.requirements if one.origin}
    code = request.job.code.files if request.job.code else {}
    reached = [os.path.abspath(path) for path, file in code.items() if file.reach != "unreached"]
    date = read_last_commit_date(folder, *([*lists, *reached] if reached else ()))
    if date >= shift_date(matrix.date, -_INACTIVE_DAYS):
        return request
    return request._replace(last_change=date, listed_on=date and read_last_commit_date(folder, *lists))


def _add_code_ranges(request: PinRequest) -> PinRequest:
    """A range that the user wrote must be met, so the code's range does not compete with it."""
    limited = {one.name for one in (*request.wanted, *request.limits) if one.specifier}
    needed = (one for one in list_needed_ranges(request.job.code) if one.name not in limited)
    return request._replace(limits=(*request.limits, *needed))


def _apply_overrides(request: PinRequest) -> PinRequest:
    """An override replaces every range on its package, the project's own too."""
    overrides = [
        one for one in request.settings.overrides if not one.url and applies(one.marker, request.platform)
    ]
    names = {one.name for one in overrides}
    wanted = (one._replace(specifier="") if one.name in names else one for one in request.wanted)
    return request._replace(
        wanted=tuple(one for one in wanted if one.name not in request.settings.excluded),
        limits=(*request.limits, *overrides),
        settings=request.settings._replace(overrides=tuple(overrides)),
    )


def _choose_target(machine: Facts, files: Sequence[Facts], stated: Facts, matrix: Matrix) -> Facts:
    """What the user states comes first, then what a project or a snapshot says, then this machine."""
    target = Facts(values={Key.HOST_GLIBC: Fact(_USUAL_GLIBC), Key.HOST_ARCH: Fact("x86_64")})
    for facts in (machine, *map(select_build_facts, files), stated):
        target = apply_target(target, infer_hardware(facts, matrix))
    for gpu in target.gpus or ():
        if gpu.capability is None:
            raise InputError(f"the matrix does not know the GPU {gpu.name!r}: name a similar one")
    if len({matrix.hardware.model(gpu.name).get("arch") for gpu in stated.gpus or ()}) > 1:
        raise InputError("the configured targets have different processors: choose one with --gpu")
    python = ".".join(map(str, series(target.text(Key.PYTHON) or "")))
    if python not in PYTHONS:
        raise InputError(f"the matrix covers Python {PYTHONS[0]} to {PYTHONS[-1]}, not {python}")
    return target


def follows_branch(package: Package) -> bool:
    """Whether it comes from a repository's newest code, and not from a commit or a release's tag."""
    url = (package.url or "").partition("#")[0]
    return url.startswith("git+") and not re.search(r"@([0-9a-f]{7,40}|v?\d[\w.-]*)$", url)


def _guess_dependencies(package: Package, request: PinRequest, matrix: Matrix) -> Package:
    """A source URL is never built, so it is taken to need what its release, or else the newest, does."""
    if not package.url or package.needs is not None or not (catalog := matrix.catalog(package.name)):
        return package
    position = catalog.position(package.version)
    needs = catalog.needs(len(catalog.versions) - 1 if position is None else position, request.platform)
    own = (need for need in needs if not need.for_extra)
    is_known = position is not None or follows_branch(package)
    return package._replace(needs=tuple(need if is_known else need._replace(specifier="") for need in own))


def _find_project_file() -> str:
    for name in _PROJECT_FILES:
        if os.path.isfile(name):
            return name
    raise InputError(
        "nothing to pin: the active environment holds no training stack, and there is no requirements.in or"
        " pyproject.toml here. Name the packages, as in `envdoctor pin trl vllm`"
    )


def _add_file(request: PinRequest, path: str, facts: Facts, matrix: Matrix) -> PinRequest:
    request, listed = _add_installed(request, facts, matrix), [path]
    if os.path.isdir(path):
        files = dict.fromkeys(one.origin.path for one in facts.requirements if one.origin)
        listed = [each for each in files if classify_name(each) == "requirements"]
        request = request._replace(unchecked=request.unchecked + facts.unchecked)
    statements = list(dict.fromkeys(statement for each in listed for statement in _read_statements(each)))
    options = [option for statement in statements for option in list_file_options(statement)]
    for number, install in enumerate(facts.installs, 1):
        if not install.uninstall:
            request = _add_install(request, install, facts.installs[number:], matrix)
            options += () if statements else install.options or _list_index_options(install)
    request = request._replace(options=tuple(dict.fromkeys([*request.options, *options])))
    return _add_comments(request, statements)


def _add_install(
    request: PinRequest, install: Install, later: Sequence[Install], matrix: Matrix
) -> PinRequest:
    removed = {one.name for each in later if each.uninstall for one in each.requirements}
    kept = [one for one in install.requirements if one.name not in removed]
    request, kept = correct_lines(request, kept, install, matrix)
    limits = [one for one in install.constraints if applies(one.marker, request.platform)]
    request = _add_requirements(_add_settings(request, install), kept, matrix)
    return request._replace(limits=(*request.limits, *limits))


def _drop_unreadable(request: PinRequest) -> PinRequest:
    """Takes out what no installer could read, such as a base image or a file that was not found."""
    written = {(statement.path, statement.first) for statement in request.statements}

    def is_readable(one: Requirement) -> bool:
        if not (one.url and one.origin) or one.origin[:2] in written or (one.name and one.editable):
            return True
        return bool(re.fullmatch(r"[\w+]+://\S+|\.\S*", one.url)) or (
            os.path.exists(one.url) and not one.url.endswith((".txt", ".sh"))
        )

    why = "it is not in these pins, because what it installs is not known"
    gaps = (Unchecked(redact_url(one.url or ""), why) for one in request.verbatim if not is_readable(one))
    return request._replace(
        verbatim=tuple(filter(is_readable, request.verbatim)), unchecked=(*request.unchecked, *gaps)
    )


def _add_settings(request: PinRequest, install: Install) -> PinRequest:
    # A step without dependencies, such as syncing a lock, has an override for every package.
    own = install._replace(
        requirements=(), constraints=(), overrides=() if install.no_deps else install.overrides
    )
    return request._replace(settings=combine_installs([request.settings, own]))


def _list_index_options(install: Install) -> list[tuple[str, str]]:
    """The indexes of a project or a command, as options. torch's own index is chosen with its build."""
    remote = [url for url in install.indexes if "://" in url and not find_index_build([url])]
    own = [(name, url) for name, url in install.package_indexes if not find_index_build([url])]
    return [
        *(("--index-url" if url == install.main_index else "--extra-index-url", url) for url in remote),
        *(("--find-links", f"{url.rstrip('/')}/{name}/") for name, url in own),
    ]


def _read_statements(path: str) -> list[RequirementsLine]:
    """Empty if the file is not in pip's format."""
    if classify_name(path) not in ("requirements", "text", None):
        return []
    statements = read_statements(shown_path(path))
    # pip would take any line with a slash for a path, as in "trl 0.15.1 / vllm 0.7.3".
    is_prose = any(
        not one.is_valid or " " in ((one.requirement and one.requirement.url) or "") for one in statements
    )
    return [] if is_prose and classify_name(path) != "requirements" else statements


def _add_comments(request: PinRequest, statements: Sequence[RequirementsLine]) -> PinRequest:
    """What requirements files say in comments: ignored rules, remarks, and a flash-attn to build."""
    texts = {path: reread_text(path) for path in {statement.path for statement in statements}}
    lines = {path: ["", "", *text.split("\n")] for path, text in texts.items()}
    comments = dict(request.comments)
    for statement in statements:
        above = re.findall(r"^\s*# ?(envdoctor: .*\S)", lines[statement.path][statement.first])
        beside = re.sub(OUR_COMMENT, "", statement.comment).strip().removeprefix("#").strip()
        if statement.requirement and statement.requirement.name and (above or beside):
            comments[statement.requirement.name] = "  # ".join(filter(None, (*above, beside)))
    steps = re.findall(rf"(?m)^{re.escape(BUILD_STEPS[1])}(\S+)$", "\n".join(texts.values()))
    unbuilt = {"flash-attn": Package("flash-attn", steps[0])} if steps else {}
    ignored = (rules for path in texts for rules in read_inline_ignores(path).values())
    return request._replace(
        existing={**unbuilt, **request.existing},
        ignored=request.ignored.union(*ignored),
        comments=comments,
        statements=(*request.statements, *statements),
    )


def _add_installed(request: PinRequest, facts: Facts, matrix: Matrix) -> PinRequest:
    wanted, existing, verbatim = list(request.wanted), dict(request.existing), list(request.verbatim)
    for name, package in facts.packages.items():
        version = package.version or ""
        if name in _NEVER_PINNED:
            continue
        if package.url and not is_gone(package.url):
            editable = package.url.startswith("file:") and not package.url.endswith(_ARCHIVES)
            verbatim.append(Requirement(name, url=package.url, editable=editable, origin=package.origin))
            existing[name] = package
        elif (catalog := matrix.catalog(name)) and catalog.is_newer(version) and not is_development(version):
            wanted.append(Requirement(name, "" if request.upgrade else f"=={public(version)}"))
        else:
            existing[name] = package._replace(url=None)
    return request._replace(wanted=tuple(wanted), existing=existing, verbatim=tuple(verbatim))


def _add_requirements(request: PinRequest, lines: Sequence[Requirement], matrix: Matrix) -> PinRequest:
    """Exact pins may be repaired, except in arguments and in files that say what a project needs."""
    wanted, existing, verbatim = list(request.wanted), dict(request.existing), list(request.verbatim)
    applying = [one for one in lines if applies(one.marker, request.platform)]
    pins = _count_versions(applying)
    verbatim += [one for one in lines if not applies(one.marker, request.platform)]
    for one in applying:
        version = pinned_version(one)
        recorded = is_recorded(one, request)
        if one.url and recorded and version and one.url.startswith(RELEASES):
            existing[one.name] = Package(one.name, public(version), one.origin)  # its wheel follows torch
        elif one.url:
            verbatim.append(one)
            existing[one.name] = Package(one.name, version, one.origin, url=redact_url(one.url))
        elif recorded and version and pins[one.name] == 1 and (request.upgrade or _can_judge(one, matrix)):
            existing[one.name] = Package(one.name, version, one.origin)
            wanted += [one._replace(specifier="")] if one.extras else []
        else:
            wanted.append(one)
    existing.pop("", None)
    written = {**request.lines, **{one.name: one for one in applying if not one.url}}
    return request._replace(wanted=tuple(wanted), existing=existing, verbatim=tuple(verbatim), lines=written)


def is_recorded(one: Requirement, request: PinRequest) -> bool:
    """Whether its file records versions, which a repair may change. So does a project that nobody maintains."""
    needs = ".in" if request.last_change else _SOURCE_FILE_SUFFIXES
    return one.origin is not None and not one.origin.path.endswith(needs)


def list_relaxed_requests(request: PinRequest, conflict: str, matrix: Matrix) -> Iterator[PinRequest]:
    """For a request with no solution: the same without the versions that the `conflict` names, and then without all.

    Those that may go are a file's pins that the matrix cannot judge and, if nobody maintains the code, its ranges.
    """
    lines = [
        one
        for one in request.wanted
        if one.specifier and is_recorded(one, request) and (request.last_change or pinned_version(one))
    ]
    names = frozenset(one.name for one in lines)
    blamed = names.intersection(re.findall(r"[\w.-]*\w", conflict))
    lowest_first = sorted(blamed, key=lambda name: (name in matrix.packages, -matrix.depth(name), name))
    groups = dict.fromkeys([*(frozenset([name]) for name in lowest_first), blamed, names])
    for group in filter(None, groups):
        opened = {one: one._replace(specifier="") for one in lines if one.name in group}
        why = "no working stack meets this line together with the others"
        yield request._replace(
            wanted=tuple(opened.get(one, one) for one in request.wanted),
            existing={
                **{one.name: Package(one.name, pinned_version(one)) for one in opened if pinned_version(one)},
                **request.existing,
            },
            corrections=(*request.corrections, *(Correction(old, new, why) for old, new in opened.items())),
        )


def _count_versions(lines: Sequence[Requirement]) -> Counter[str]:
    """How many different exact versions each package has."""
    return Counter(name for name, version in {(one.name, pinned_version(one)) for one in lines} if version)


def _can_judge(wanted: Requirement, matrix: Matrix) -> bool:
    """A release that the matrix lacks is the user's to keep, as no rule can say that another is better."""
    return wanted.name not in matrix.packages or not is_foreign(wanted, matrix)
