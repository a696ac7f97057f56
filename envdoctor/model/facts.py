"""What is known about one stack. Plain data, each piece with its origin; None means unknown.

Named tuples, because importing dataclasses costs a tenth of the hook's time budget. A named tuple compiles each
annotation that is text, so the modules that define many do not use `from __future__ import annotations`.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from envdoctor.model.basics import Location as Location
from envdoctor.model.basics import Severity as Severity
from envdoctor.model.basics import Value as Value
from envdoctor.model.code import Code
from envdoctor.model.keys import Key

Effect = Literal["hang", "wrong-result", "crash", "slowdown"]

NCCL_WHEELS = ("nvidia-nccl-cu11", "nvidia-nccl-cu12", "nvidia-nccl-cu13")  # all install the same file
# Fixed values of Unchecked.what. Snapshots store them, so they must not be reworded.
TARGET_GPU, MACHINE_GPUS = "GPU", "GPUs"
UNKNOWN = "<unknown>"  # the value of a setting that is given, but as something we cannot evaluate


class Fact(NamedTuple):
    """The value of one key of model/keys.py, and where it was read."""

    value: Value
    origin: Location | None = None


class Build(NamedTuple):
    """What a compiled distribution's main GPU library was built for."""

    cuda: str | None = None  # "12.4", "12" if only the major is known, "" for a build without CUDA
    sass: tuple[str, ...] | None = None  # "70", "90a", "100f"
    ptx: tuple[str, ...] = ()
    cxx11_abi: bool | None = None
    nccl: str | None = None  # the NCCL that it is, or was compiled against


class Dependency(NamedTuple):
    """A declared requirement whose environment marker holds."""

    name: str
    specifier: str = ""
    extras: tuple[str, ...] = ()
    for_extra: str = ""  # the extra of the declaring package that asks for it


class Package(NamedTuple):
    """A distribution that is installed, or that an install would bring."""

    name: str  # normalised; "nccl" stands for the NCCL library that really loads
    version: str | None = None  # with its local part: "2.6.0+cu124"
    origin: Location | None = None
    # predicted: what any installer would pick. guessed: installers may differ. implied: another's exact pin.
    basis: Literal["stated", "predicted", "guessed", "implied"] = "stated"
    url: str | None = None  # VCS, archive or editable source, credentials removed
    build: Build | None = None  # read from the files; if None, the matrix is used
    needs: tuple[Dependency, ...] | None = None  # read from the metadata; if None, the matrix is used
    # The rules' code markers that were tested in its files, each as "rule-id range".
    markers_true: tuple[str, ...] = ()
    markers_false: tuple[str, ...] = ()


class Requirement(NamedTuple):
    """One requirement as the user wrote it."""

    name: str  # normalised; "" for a path or URL that does not reveal its name
    specifier: str = ""
    extras: tuple[str, ...] = ()
    marker: str = ""
    url: str | None = None  # as written, so it may hold credentials
    editable: bool = False
    origin: Location | None = None
    is_expanded: bool = False  # a local project whose own requirements are listed beside it

    @property
    def spelled(self) -> str:
        """Its name, extras and range."""
        return self.name + (f"[{','.join(self.extras)}]" if self.extras else "") + self.specifier


class Redeclaration(NamedTuple):
    """Requirements that uv is told to use in place of those that a package declares."""

    name: str
    version: str  # "" for every release
    requirements: tuple[Requirement, ...]
    is_complete: bool  # False if the package's requirements on other names still hold


class Install(NamedTuple):
    """One run of an installer: a requirements file, or one `pip install` command."""

    requirements: tuple[Requirement, ...] = ()
    constraints: tuple[Requirement, ...] = ()
    indexes: tuple[str, ...] = ()  # index and find-links URLs in order of priority, credentials removed
    overrides: tuple[Requirement, ...] = ()  # replace every declared range on their names
    upgrade: bool = False
    no_deps: bool = False
    uninstall: bool = False  # removes `requirements` instead
    options: tuple[tuple[str, str], ...] = ()  # index options as written, so they may hold credentials
    installer: Literal["", "pip", "uv", "poetry", "conda"] = ""  # "" for a file that no command names
    main_index: str = ""  # the one of `indexes` that replaces the default index
    first_index: bool = False  # a package comes from the first index that has it, not from the best of all
    package_indexes: tuple[tuple[str, str], ...] = ()  # a package, and the only index that serves it
    torch_backend: str = ""  # "cu129", "cpu" or "auto": uv's option, or the build that conda is asked for
    exclude_newer: tuple[tuple[str, str], ...] = ()  # a package ("" for all), and a day ("" for no limit)
    redeclared: tuple[Redeclaration, ...] = ()
    excluded: tuple[str, ...] = ()  # never installed, whatever requires them
    requires_python: str = ""  # the range that its projects allow
    reinstall: bool = False  # installed dependencies are chosen again too
    prerelease: bool = False
    no_build_isolation: bool = False

    def cutoff_of(self, name: str) -> str:
        """The last day whose releases of this package count, as "2025-05-10"; empty if all count."""
        days = dict(self.exclude_newer)
        return days.get(name, days.get("", ""))


class Gpu(NamedTuple):
    name: str
    capability: str | None = None  # "8.9"; None is looked up by name
    memory_mib: int | None = None
    mig: bool = False
    origin: Location | None = None


class Job(NamedTuple):
    """One launch command with everything that configures it."""

    origin: Location
    values: Mapping[str, Fact]  # launch.*, flag.*, ds.*, env.* and model: see docs/writing-a-rule.md
    known_unset: frozenset[str] = frozenset()  # namespaces in which an absent key is unset, not unknown
    files: frozenset[str] | None = (
        None  # the files of Facts.code that it may run; None if its code is not in sight
    )
    other_files: frozenset[str] = frozenset()  # those of the entry points that are in no job

    @property
    def is_training(self) -> bool:
        return self.values.get(Key.LAUNCH_ROLE, Fact("")).value == "trainer"


class Observation(NamedTuple):
    """Something seen that no version range expresses. The rule `rule_id` gives its verdict."""

    rule_id: str
    summary: str  # the finding's headline
    subjects: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()
    detail: str = ""  # replaces the rule's cause
    fix: str = ""  # replaces the rule's fix
    max_severity: Severity = "error"  # lower it when the observation is less than certain


class Unchecked(NamedTuple):
    """Something that could not be judged, and the reason."""

    what: str
    why: str

    @property
    def is_unstated_target(self) -> bool:
        return isinstance(self, UnstatedTarget)

    @property
    def is_about_gpus(self) -> bool:
        return self.what in (TARGET_GPU, MACHINE_GPUS)


class UnstatedTarget(Unchecked):
    """A GPU, driver or Python version that the user did not name."""


class Contents(NamedTuple):
    """The packages that an install may bring, apart from what the `unknown` ones among them require."""

    names: frozenset[str]
    unknown: tuple[str, ...] = ()


class Facts(NamedTuple):
    """One stack: an install (`packages`), or a request for one (`installs`, run in order on top)."""

    label: str = ""
    packages: Mapping[str, Package] = {}
    # all: an absent package is missing. listing: pip list or freeze, which may have been cut.
    # predicted: the packages of the matrix that `installs` would bring.
    completeness: Literal["all", "listing", "predicted", "partial"] = "partial"
    omitted: frozenset[str] = frozenset()  # never listed, as pip freeze never lists setuptools
    contents: Contents | None = None  # of `installs`
    installs: tuple[Install, ...] = ()
    gpus: tuple[Gpu, ...] | None = None  # one entry per visible card
    values: Mapping[str, Fact] = {}  # python, driver, driver.cuda, gpu.*, host.*, env.* and model
    known_unset: frozenset[str] = frozenset()  # keys, or whole namespaces, that are unset if absent
    jobs: tuple[Job, ...] = ()
    observations: tuple[Observation, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    code: Code | None = None  # None if no Python file is in sight
    assumption: str = ""  # what someone must do to get this stack, if the repository documents another
    is_unused: bool = False  # nothing in the repository suggests that anyone does
    is_offered: bool = False  # the README names its list of packages, if only for reference
    is_documented: bool = False  # the README shows how to train, so its jobs are the ones that people run
    is_aside: bool = False  # the README's install, with the repository's own jobs that it does not lead to

    @property
    def may_install(self) -> frozenset[str] | None:
        """All that `installs` may bring. None if that is not known."""
        return self.contents.names if self.contents and not self.contents.unknown else None

    @property
    def requirements(self) -> list[Requirement]:
        """Those of all the steps that install something."""
        return [one for install in self.installs if not install.uninstall for one in install.requirements]

    @property
    def arch(self) -> str:
        return self.text(Key.HOST_ARCH) or "x86_64"

    def text(self, key: str) -> str | None:
        fact = self.values.get(key)
        return None if fact is None or fact.value == UNKNOWN else str(fact.value)

    def overlaid(self, top: "Facts") -> "Facts":
        """Both sets of facts about one stack; where they disagree, `top` wins."""
        described = top if top.packages and top.completeness != "partial" else self
        return Facts(
            label=self.label or top.label,
            packages={**self.packages, **top.packages},
            completeness=described.completeness,
            omitted=described.omitted,
            installs=self.installs + top.installs,
            gpus=self.gpus if top.gpus is None else top.gpus,
            values={**self.values, **top.values},
            known_unset=self.known_unset | top.known_unset,
            jobs=self.jobs + top.jobs,
            observations=self.observations + top.observations,
            unchecked=self.unchecked + top.unchecked,
            code=top.code or self.code,
            assumption=self.assumption or top.assumption,
            is_unused=self.is_unused or top.is_unused,
            is_documented=self.is_documented or top.is_documented,
            is_aside=self.is_aside or top.is_aside,
        )
