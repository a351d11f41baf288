"""The declared checks and faults, read from the source of `checks/` so that torch need not be imported."""

import ast
import difflib
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from headcheck.support.errors import UsageError
from headcheck.support.files import read_source

# The report's order. Other files follow these.
TOPICS = (
    *("functions", "function_invariances", "function_numerics", "function_gradients", "function_oracle"),
    *("basics", "padding", "pooling", "end_of_text", "causality", "encoding", "losses", "precision"),
    *("generation", "labels", "objective", "company", "updates", "splitting", "ranks"),
    *("gradients", "schedules", "evaluation", "repeating", "saving", "adapters"),
)

# The faults of each check that has been declared in this process, which a user's own are among.
DECLARED: dict[str, list[str]] = {}


class Declaration(NamedTuple):
    """A check as its source declares it."""

    name: str
    on: list[str]
    summary: str
    faults: list[str]


@functools.cache
def topic_files() -> list[Path]:
    """The files of `checks/`, in order."""
    files = {path.stem: path for path in sorted(Path(__file__).with_name("checks").glob("[!_]*.py"))}
    return [files.pop(topic) for topic in TOPICS] + list(files.values())


@functools.cache
def declarations() -> list[Declaration]:
    """Every function under `@check`."""
    nodes: list[Any] = [node for path in topic_files() for node in ast.parse(path.read_bytes()).body]
    constants = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}

    def names(node: Any) -> list[str]:
        """The subjects or the faults that an expression lists."""
        match node:
            case ast.Name(id=name):
                return names(constants[name]) if name in constants else [name]
            case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                return [name]
        return [name for part in ast.iter_child_nodes(node) for name in names(part)]

    found = []
    for node in nodes:
        for call in getattr(node, "decorator_list", []):
            if ast.unparse(call).startswith("check("):
                given = {keyword.arg: names(keyword.value) for keyword in call.keywords}
                summary = (ast.get_docstring(node) or "").partition("\n")[0]
                found.append(Declaration(names(call)[0], given["on"], summary, given.get("faults", [])))
    return found


def check_names() -> list[str]:
    """The names that `--only`, `--require` and waivers may use."""
    return list(dict.fromkeys(one.name for one in declarations()))


def fault_names() -> set[str]:
    """The names that waivers may use."""
    return set[str]().union(*(one.faults for one in declarations()), *DECLARED.values())


def declare_from(model: object) -> None:
    """Know the names of the checks and faults in a `file.py:name`, before it is run."""
    path = Path(str(model).rpartition(":")[0] if isinstance(model, str) else "")
    if path.suffix == ".py":
        text = read_source(path)
        for name in re.findall(r"""@(?:\w+\.)*check\(\s*["']([\w-]+)""", text):
            DECLARED.setdefault(name, re.findall(r"""Fault\(\s*["']([\w-]+)""", text))


def known_checks(names: Iterable[str] | str, where: str) -> tuple[str, ...]:
    """Split names that may be joined by commas, and refuse any that is not a check."""
    given = [names] if isinstance(names, str) else names
    found = tuple(part.strip() for name in given for part in name.split(","))
    for name in found:
        if name not in check_names() and name not in DECLARED:
            close = difflib.get_close_matches(name, check_names(), n=1)
            advice = f"did you mean {close[0]}?" if close else f"the checks are {', '.join(check_names())}"
            raise UsageError(f"{where}: there is no check {name!r}: {advice}")
    return found
