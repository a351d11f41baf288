"""Work that pytest and Hypothesis do for a reader, which no scored run has."""

import dis
import functools
import importlib.metadata
import sys
from types import ModuleType
from typing import Any

import _pytest.fixtures
import _pytest.nodes
import _pytest.unraisableexception
import hypothesis.core
import hypothesis.strategies._internal.core


def install(native: bool) -> None:
    describe = _pytest.nodes.Node._repr_failure_py

    def describe_briefly(self: Any, excinfo: Any, style: Any = None) -> Any:
        # pytest takes the place of a skipped module from the real description.
        return describe(self, excinfo, style) if style == "line" else excinfo.typename

    _pytest.nodes.Node._repr_failure_py = describe_briefly  # type: ignore[method-assign]
    vars(hypothesis.core)["format_exception"] = lambda *_: ""
    vars(_pytest.unraisableexception)["gc_collect_harder"] = lambda *_: None
    # With libcst installed, each failure would be turned into a patch that adds an @example.
    sys.modules["hypothesis.extra._patching"] = None  # type: ignore[assignment]
    _check_composites_by_bytecode()
    if native:
        _pass_over_bare_plugins()
        # Each start of pytest reads every installed package's metadata, twice, to find plugins.
        found = [_Remembered(distribution) for distribution in importlib.metadata.distributions()]
        lookup = importlib.metadata.distributions
        vars(importlib.metadata)["distributions"] = lambda **terms: lookup(**terms) if terms else iter(found)


def _check_composites_by_bytecode() -> None:
    """Hypothesis parses the source of each composite strategy, to warn if it never uses `draw`."""
    names = vars(hypothesis.strategies._internal.core)
    by_source = names.get("is_first_param_referenced_in_function")

    def uses_draw(function: Any) -> Any:
        code = getattr(function, "__code__", None)
        if code and code.co_argcount and not hasattr(function, "__wrapped__"):
            loads = (
                step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD_FAST")
            )
            if code.co_varnames[0] in code.co_cellvars or code.co_varnames[0] in loads:
                return True
        return by_source and by_source(function)

    names["is_first_param_referenced_in_function"] = uses_draw


def _pass_over_bare_plugins() -> None:
    """Each start of pytest searches all of its own plugins for fixtures, and most have none."""
    manager: Any = _pytest.fixtures.FixtureManager
    parse = manager.parsefactories
    bare: set[int] = set()

    def parse_unless_bare(self: Any, *args: Any, **named: Any) -> None:
        holder = args[0] if args else named.get("holder")
        if id(holder) in bare:
            return
        parse(self, *args, **named)
        if isinstance(holder, ModuleType) and holder.__name__.startswith("_pytest."):
            kinds = set(map(type, vars(holder).values()))
            if _pytest.fixtures.FixtureFunctionDefinition not in kinds:
                bare.add(id(holder))

    manager.parsefactories = parse_unless_bare


class _Remembered(importlib.metadata.Distribution):
    def __init__(self, distribution: importlib.metadata.Distribution) -> None:
        self._distribution = distribution

    def read_text(self, filename: str) -> str | None:
        return self._distribution.read_text(filename)

    def locate_file(self, path: Any) -> Any:
        return self._distribution.locate_file(path)

    @functools.cached_property
    def entry_points(self) -> importlib.metadata.EntryPoints:
        return self._distribution.entry_points

    @functools.cached_property
    def files(self) -> list[importlib.metadata.PackagePath] | None:
        return self._distribution.files
