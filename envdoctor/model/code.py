"""What the user's Python files and notebooks use from the packages of the API index."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from envdoctor.model.basics import Location, Severity, Value

UseKind = Literal[
    "import",  # `target` is imported
    "attribute",  # `target` is read as an attribute of a module, class or instance
    "call",  # `target` is called with `arguments`; each keyword is also a use of its own
    "keyword",  # `target` is called with the keyword `name`
    "field",  # `name` is passed to a dataclass of the user's, and must be a field of `target` or `others`
    "option",  # the same for a flag that reaches an argument parser
    "recipe-key",  # the same for a key of a recipe
    "ignored-key",  # the same, for a parser that skips unknown keys in silence
    "refusal",  # the code raises an error of its own with the releases in `only_with`
    "override",  # a subclass of `target` defines the method `name`
]
Reach = Literal[
    "entry",  # the file is launched, is a training script, or was named by the user
    "imported",  # an entry point always imports it
    "optional",  # an entry point imports it under a condition, or inside a function
    "unpaired",  # only for a use: a training script reaches it, but may be meant for another stack
    "unreached",
]
Certainty = Literal[
    "always",  # it runs whenever its file or function does, given `only_with`
    "conditional",  # it is under a test of the job's settings, or in a function that nothing seems to call
    "guarded",  # it is under a test of versions that could not be evaluated
    "handled",  # the code catches the error
]
CERTAINTIES: tuple[Certainty, ...] = ("always", "conditional", "guarded", "handled")
# Each pair is an import name and a mask of its catalog's positions. The next higher bit stands for "not installed".
ReleaseCondition = tuple[tuple[str, int], ...]


class Symbol(NamedTuple):
    """A module, or a chain of attributes of one, as the code spells it."""

    module: str
    attributes: tuple[str, ...] = ()

    @property
    def dotted(self) -> str:
        return ".".join((self.module, *self.attributes))

    @property
    def root(self) -> str:
        return self.module.partition(".")[0]

    @property
    def last(self) -> str:
        return self.dotted.rpartition(".")[2]

    def child(self, *names: str) -> "Symbol":
        return Symbol(self.module, self.attributes + names)


class Argument(NamedTuple):
    name: str  # "" if it is positional, "*" for unpacked arguments that cannot be read
    line: int
    value: Value | None = None  # a literal, or a variable that is assigned one literal
    maker: str = ""  # the function or class of a package that made the value
    is_optional: bool = False  # an unpacked dictionary has it only under a condition


class CallShape(NamedTuple):
    positional: int
    keywords: tuple[str, ...]
    unpacks: bool


class Signature(NamedTuple):
    """The arguments that a callable accepts."""

    positional: tuple[str, ...]
    keywords: frozenset[str]
    required: frozenset[str] = frozenset()
    any_positional: bool = False
    any_keyword: bool = False

    def unexpected(self, call: CallShape) -> list[str]:
        return [] if self.any_keyword else [name for name in call.keywords if name not in self.keywords]

    def fits_in_number(self, call: CallShape) -> bool:
        if call.positional > len(self.positional) and not self.any_positional:
            return False
        return call.unpacks or self.required <= {*self.positional[: call.positional], *call.keywords}

    def accepts(self, call: CallShape) -> bool:
        return not self.unexpected(call) and self.fits_in_number(call)


class CodeUse(NamedTuple):
    kind: UseKind
    target: Symbol
    location: Location
    name: str = ""
    arguments: tuple[Argument, ...] = ()
    others: tuple[Symbol, ...] = ()
    on_instance: bool = False  # a method is called on an instance, not on its class
    signature: Signature | None = None  # of an override
    replaced: frozenset[str] = frozenset()  # the methods that the subclass defines without calling the base's
    only_with: tuple[ReleaseCondition, ...] = ((),)  # its guards let it run when any of these holds
    certainty: Certainty = "always"
    reach: Reach = "entry"
    patched: bool = False  # the code, or a package that it imports, supplies or replaces the target

    @property
    def is_sure(self) -> bool:
        """It runs whatever the job's settings are."""
        return self.certainty == "always" and self.reach != "optional"

    @property
    def max_severity(self) -> Severity | None:
        """How severe a failure of this use is. None if it does no harm."""
        if self.certainty == "handled":
            return None
        if self.patched or self.certainty == "guarded":
            return "note"
        return "error" if self.certainty == "always" and self.reach in ("entry", "imported") else "warning"


class CodeMismatch(NamedTuple):
    """Why a use fails."""

    kind: Literal["module", "name", "platform", "keyword", "too-many", "required", "override", "refused"]
    root: str  # the import name of the package that lacks it
    owner: str  # the module, class or function that lacks `name`; for an override, the arguments passed
    name: str = ""
    is_certain: bool = True  # otherwise the framework makes this call only with some settings


class FailingUse(NamedTuple):
    use: CodeUse
    mismatch: CodeMismatch
    severity: Severity
    doubt: str  # why it is not an error


class CodeFile(NamedTuple):
    reach: Reach
    imports: frozenset[str] = frozenset()  # the top-level names of all the packages that it imports
    dynamic: frozenset[str] = frozenset()  # import names whose use it hides; "*" stands for any
    words: frozenset[str] = frozenset()  # those of the words that rules ask about that its text has
    reaches: frozenset[str] = frozenset()  # for an entry point: the files that it may import, and itself
    # For an entry point: what it imports from packages whenever it starts, each with one place. These are top-level
    # modules, submodules and, for packages outside the API index, dotted names.
    required: tuple[tuple[str, Location], ...] = ()


class CodePatch(NamedTuple):
    """An assignment to an attribute of a package, such as `torch.load = ...`."""

    target: Symbol
    location: Location
    reach: Reach = "entry"


class CodeLaunch(NamedTuple):
    """A script's command that starts a Python file or module of the user's."""

    program: str  # as written
    origin: Location
    path: str = ""  # empty if the file was not found
    options: tuple[tuple[str, Location], ...] = ()
    recipe_option: str = ""  # the option that names the recipe; empty if it is a positional argument
    recipe_keys: tuple[tuple[str, Location], ...] = ()


class Code(NamedTuple):
    """The code that runs on one stack. Files are named as in `Location.path`."""

    files: Mapping[str, CodeFile] = {}
    uses: tuple[CodeUse, ...] = ()
    patches: tuple[CodePatch, ...] = ()
    launches: tuple[CodeLaunch, ...] = ()
    is_partial: bool = False  # it holds only what some changed files affect
    requested: frozenset[str] = frozenset()  # the packages that any of the repository's stacks names
    install_advice: str = ""  # what its READMEs say about installing
