"""Write docs/api.md from the docstrings. With `--check`, fail if that page is out of date."""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = """
    scanners stopping priors phantoms physics pipeline listmode io diagnostics uncertainty nn plot
    geometry operators projectors models solvers solvers.maximum_entropy
""".split()  # noqa: SIM905
SECTION = re.compile(r"^(Args|Attributes|Example):\n((?:    .*\n?)+)", re.MULTILINE)
KINDS = griffe.ParameterKind


def markdown(item: Any) -> str:
    """A docstring, with its arguments as a list and its example as a block that CI does not run."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).rstrip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        entries = re.sub(r"^([\w, ]+?):", r"- `\1`:", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
        return ("Attributes:\n\n" if title == "Attributes" else "") + entries + "\n"

    return SECTION.sub(section, item.docstring.value).rstrip() if item.docstring else ""


def parameters(function: Any) -> Iterator[str]:
    starred = False
    for parameter in function.parameters:
        stars = {KINDS.var_positional: "*", KINDS.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is KINDS.keyword_only and not starred:
            yield "*"
        starred |= parameter.kind in (KINDS.var_positional, KINDS.keyword_only)
        if parameter.name not in ("self", "cls"):
            has_default = parameter.default is not None and not stars
            yield stars + parameter.name + f"={parameter.default}" * has_default


def lineage(cls: Any) -> list[Any]:
    """The class, then its bases in this package."""
    return [cls, *cls.mro()]


def fields(cls: Any) -> Iterator[str]:
    """What an Equinox module or a named tuple without an `__init__` is built from."""
    for base in reversed(lineage(cls)):
        for name, member in base.attributes.items():
            if not member.inherited and member.annotation is not None and "property" not in member.labels:
                has_default = member.value is not None and "field(" not in str(member.value)
                yield name + f"={member.value}" * has_default


def signature(item: Any) -> str:
    """How it is called. Nothing for a class that only serves as a base, a warning or an enumeration."""
    if item.is_attribute:
        return f"{item.name} = {item.value}"
    function = item if item.is_function else item.all_members.get("__init__")
    if function is not None:
        return f"{item.name}({', '.join(parameters(function))})"
    is_abstract = any("abstractmethod" in member.labels for member in item.members.values())
    given = ", ".join(fields(item))
    return f"{item.name}({given})" if given and not is_abstract else ""


def returned(function: Any) -> str:
    """Where the class of a function's result is defined, if that is in this package."""
    path = function.returns.canonical_path if isinstance(function.returns, griffe.ExprName) else ""
    return resolved("", function.modules_collection[path]).path if path.startswith("jaxpet.") else ""


def members(cls: Any, homes: dict[str, str]) -> Iterator[str]:
    """The documented methods, properties and constants, apart from those of a base with its own entry."""
    seen = set()
    for base in lineage(cls):
        if base is not cls and base.path in homes:
            return
        for name, member in base.members.items():
            if member.docstring and name not in seen and (name == "__call__" or not name.startswith("_")):
                seen.add(name)
                call = f"({', '.join(parameters(member))})" if member.is_function else ""
                yield f"- `{name}{call}`: {textwrap.indent(markdown(member), '  ').lstrip()}"


def entry(name: str, item: Any, homes: dict[str, str]) -> Iterator[str]:
    if not item.docstring and not item.is_attribute:
        sys.exit(f"{name} is public, but has no docstring. Add one in {item.relative_filepath}.")
    yield f"### `{name}`"
    if text := signature(item):
        yield f"```text\n{textwrap.fill(text, 100, subsequent_indent='    ')}\n```"
    yield markdown(item)
    if item.is_function and (result := homes.get(returned(item))):
        yield f"Returns {link(result)}."
    if item.is_class and (base := next((base for base in item.mro() if base.path in homes), None)):
        yield f"Extends {link(homes[base.path])}."
    if item.is_class and (listed := "\n".join(members(item, homes))):
        yield f"Members:\n\n{listed}"


def link(name: str) -> str:
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def public(module: Any) -> dict[str, Any]:
    names = module.exports or [name for name, member in module.members.items() if not member.is_alias]
    found = {name: resolved(name, module[name]) for name in sorted(map(str, names), key=str.lower)}
    return {name: item for name, item in found.items() if not item.is_module}


def resolved(name: str, member: Any) -> Any:
    """Follow imports to the definition. A function may have the name of its own module, as `fbp` does."""
    item = member.final_target if member.is_alias else member
    return resolved(name, item[name]) if item.is_module and name in item.members else item


def page() -> str:
    package = griffe.load("jaxpet", search_paths=[ROOT], allow_inspection=False)
    modules = {"jaxpet": package} | {f"jaxpet.{name}": resolved("", package[name]) for name in MODULES}
    contents = {path: public(module) for path, module in modules.items()}
    # A name that several modules export is described under the first.
    homes = {
        item.path: f"{path}.{name}"
        for path, items in reversed(contents.items())
        for name, item in items.items()
    }
    parts = [
        "# API reference",
        "`scripts/api_reference.py` builds this page from the docstrings. Units and axes are in "
        "[Conventions](conventions.md).",
        "| Module | Holds |\n|---|---|\n"
        + "\n".join(
            f"| {link(path)} | {markdown(module).splitlines()[0]} |" for path, module in modules.items()
        ),
    ]
    for path, items in contents.items():
        index = ", ".join(
            link(homes[item.path]).replace(homes[item.path], name) for name, item in items.items()
        )
        parts += [f"## `{path}`", markdown(modules[path]), index]
        for name, item in items.items():
            if homes[item.path] == f"{path}.{name}":
                parts += entry(homes[item.path], item, homes)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare the page, and write nothing")
    if not parser.parse_args().check:
        PAGE.write_text(page(), encoding="utf-8", newline="\n")
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date. Run `python scripts/api_reference.py`.")
