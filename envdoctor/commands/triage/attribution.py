"""Who asked for something that is missing, and which distribution should have had it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from envdoctor.commands.triage.missing_symbols import MissingSymbol
from envdoctor.inputs.logs.frames import OWN, PYTHON, Frame, find_owner, locate_file
from envdoctor.knowledge.api_issues import NameFact, find_name
from envdoctor.knowledge.loader import Matrix
from envdoctor.rules.context import Context

_INDEXED_AS = {"name": ("name", "module"), "keyword": ("keyword", "attribute")}
_SYMBOL_OWNERS = {r"_ZN?K?(?:3c10|2at|5torch)|aoti_torch_|torch_": "torch", "nccl": "nccl"}
# Frames that only pass a request on.
_FORWARDING_FUNCTIONS = re.compile(
    r"__getattr(?:ibute)?__|_get_module|require_version\w*|_compare_versions|requires_backends|wrapp\w+|_inner_fn"
)
# Their decorators wrap only their own package's functions.
_OWN_DECORATORS = ("huggingface_hub/utils/_validators.py", "torch/distributed/c10d_logger.py")
_MODEL_CLASS = re.compile(r"\w(?:Tokenizer(?:Fast)?|ForCausalLM|ForConditionalGeneration|ImageProcessor)$")
_BASE_TRAINER = "transformers"  # whose Trainer the frameworks subclass
_SUSPECTS = 4


class Attribution:
    """`provider` and `consumer` are distributions, OWN or PYTHON, and empty where they are unknown."""

    def __init__(
        self, missing: MissingSymbol, message: str, frames: Sequence[Frame], context: Context, matrix: Matrix
    ) -> None:
        self._missing, self._message, self._frames = missing, message, frames
        self._context, self._matrix, self._packages = context, matrix, context.facts.packages
        self.fact = self._look_up()
        self.provider = self.fact.provider if self.fact else self._guess_provider()
        self.consumer = self._find_caller()
        is_inherited = (
            missing.kind in ("attribute", "call") and missing.owner.endswith("Trainer") and not self.fact
        )
        if is_inherited and self.consumer in ("", self.provider) and self.provider != _BASE_TRAINER:
            self.consumer, self.provider = self.provider, _BASE_TRAINER

    def _look_up(self) -> NameFact | None:
        kind, name, owner = self._missing
        if kind in ("call", "symbol", "version"):
            return None
        index = self._matrix.section("names")
        kinds = _INDEXED_AS.get(kind, (kind,))
        # A message names the class of the object, and the index the class that defines the member.
        found = [fact for fact in find_name(index, name, owner) if fact.kind in kinds]
        if kind == "module":
            return next((fact for fact in found if fact.name == name), None)
        if kind == "name" and owner:  # a module's path is whole: `utils` is not `accelerate.utils`
            found = [fact for fact in found if fact.owner == owner]
        if not found and kind in ("keyword", "attribute") and "_" in name:
            found = self._look_up_in_other_classes(kinds)
        if not owner and kind == "name" and len({fact.provider for fact in found}) > 1:
            found = [fact for fact in found if not fact.wanted_by.keys().isdisjoint(self._packages)]
        return max(
            found, key=lambda fact: (fact.provider in self._packages, len(fact.wanted_by)), default=None
        )

    def _look_up_in_other_classes(self, kinds: Sequence[str]) -> list[NameFact]:
        kind, name, owner = self._missing
        if self._frames and self._frames[0].owner == OWN:
            return []
        method = owner.rpartition(".")[2] if kind == "keyword" and not owner.endswith("__init__") else ""
        found = [
            fact for fact in find_name(self._matrix.section("names"), name, method) if fact.kind in kinds
        ]
        is_only = owner == "__init__" and len({fact.provider for fact in found} & self._packages.keys()) == 1
        return [fact for fact in found if fact.wanted_by or (is_only and fact.provider in self._packages)]

    def _guess_provider(self) -> str:
        kind, name, owner = self._missing
        if kind == "version":
            return owner
        if kind == "symbol":
            return next((package for prefix, package in _SYMBOL_OWNERS.items() if re.match(prefix, name)), "")
        if kind in ("name", "module"):
            file = re.search(r" \(([^()]+\.py)\)", self._message)
            provider = find_owner(owner or name) if owner or kind == "module" else ""
            is_known = provider in self._packages or provider in self._matrix.packages
            return provider if is_known or not file else locate_file(file[1])[1]
        if kind in ("keyword", "call") and self._frames and self._frames[0].file in _OWN_DECORATORS:
            return self._frames[0].owner
        return self._guess_class_provider(owner.partition(".")[0])

    def _guess_class_provider(self, holder: str) -> str:
        provides = self._matrix.section("names")["provides"]
        having = [
            one
            for one, groups in provides.items()
            if any(f"{group}.".count(f".{holder}.") for group in groups)
        ]
        if holder[:1].isupper() and len(having) == 1:
            return str(having[0])
        if _MODEL_CLASS.search(holder):
            return "transformers"
        named_after = (one for one in self._matrix.policy["stack"] if holder.lower().startswith(one))
        return str(next(named_after, "")) if holder[:1].isupper() else ""

    def _find_caller(self) -> str:
        """Whose code asked for it; empty if there is no traceback."""
        if self._missing.kind == "symbol" and (owner := locate_file(self._missing.owner)[1]) != OWN:
            return owner
        asking = [
            frame.owner
            for frame in self._frames
            if frame.owner != PYTHON and not _FORWARDING_FUNCTIONS.fullmatch(frame.function)
        ]
        if self._missing.kind == "keyword" and self.fact:
            # No release passes an argument that it lacks itself, so it only forwarded **kwargs.
            asking = [owner for owner in asking if owner != self.provider] or asking
        return next(iter(asking), "")

    def list_suspects(self) -> list[str]:
        """Who may use it: the caller, or else installed packages that are known to, or that use the provider."""
        if self.consumer:
            return [] if self.consumer in (OWN, self.provider) else [self.consumer]
        wanted_by = self.fact.wanted_by if self.fact else {}
        if known := [name for name in wanted_by if self.list_releases_using(name)]:
            return known
        others = [
            name
            for name in self._packages
            if name != self.provider and self._packages[name].basis != "implied"
        ]
        if named := [name for name in others if re.search(rf"(?i)\b{name}\b", self._message)]:
            return named
        stack = [*self._matrix.policy["constraining"], *self._matrix.policy["stack"]]
        above = stack[: stack.index(self.provider)] if self.provider in stack else stack
        return [name for name in above if name in others and not self._is_below(name)][:_SUSPECTS]

    def _is_below(self, name: str) -> bool:
        """Whether the provider uses this package, and not the other way round."""

        def uses(user: str, used: str) -> bool:
            catalog = self._matrix.catalog(user)
            return catalog is not None and any(row.name == used for row in catalog.requirements)

        return uses(self.provider, name) and not uses(name, self.provider)

    def list_releases_using(self, name: str) -> list[str]:
        """The releases of an installed package that use it, if the installed one is among them."""
        ranges = self.fact.wanted_by.get(name, ()) if self.fact else ()
        return list(ranges) if any(self._context.in_range(name, specifier) for specifier in ranges) else []
