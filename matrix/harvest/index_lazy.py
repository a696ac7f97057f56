"""The names and modules that transformers 5 makes when they are imported, so that code for version 4 keeps working."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from envdoctor.analysis.api.sources import Source
from matrix.harvest.index_modules import ModuleSummary


def add_legacy_names(modules: dict[str, ModuleSummary], source: Source) -> None:
    def read(module: str) -> str:
        return source.read_text(source.layout[module])

    root = modules["transformers"]
    made = tuple(_list_made_names(modules, read))
    facts = tuple(fact for fact in root.facts if fact[0] != "+modules")
    modules["transformers"] = root._replace(facts=(*facts, ("+made", made)))
    for name, summary in modules.items():
        if made and summary.is_lazy:
            modules[name] = summary._replace(facts=(*summary.facts, ("~", ("+made",))))
    modules.update(list(_list_aliases(modules, read("transformers"))))


def _list_made_names(modules: Mapping[str, ModuleSummary], read: Callable[[str], str]) -> Iterator[str]:
    """A class also answers to its name with "Fast", and a removed tokenizer to one that has the same converter."""
    lazy_class = read("transformers.utils.import_utils").partition("\nclass _LazyModule")[2]
    lazy_class = lazy_class.partition("\nclass ")[0]
    endings = tuple(re.findall(r'name\.endswith\("(\w+)Fast"\)', lazy_class))
    for summary in modules.values() if endings else ():
        yield from (f"{name}Fast" for name in summary.exports or () if name.endswith(endings))
    yield from (f"{name}Fast" for name in modules["transformers"].names if name.endswith(endings))
    if "SLOW_TO_FAST_CONVERTERS" in lazy_class:
        for name in re.findall(r'"(\w+)": \w+Converter,', read("transformers.convert_slow_tokenizer")):
            yield from (name, f"{name}Fast")


def _list_aliases(modules: Mapping[str, ModuleSummary], text: str) -> Iterator[tuple[str, ModuleSummary]]:
    text = text.rpartition("\nelse:\n")[2]
    for alias, target in re.findall(r'[."](\w+)"[,:] "\.?(\w+)"', text):
        if summary := modules.get(f"transformers.{target}"):
            facts = (*summary.facts, ("~", ("*ImageProcessorFast",)))
            yield f"transformers.{alias}", summary._replace(facts=facts)
    for name in modules if re.search(r"image_processing_[*(]", text) else ():
        if re.fullmatch(r"transformers\.models\.\w+\.image_processing_\w+(?<!_fast)", name):
            yield f"{name}_fast", ModuleSummary(is_open=True)
