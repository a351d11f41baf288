"""Express a variant as new code for one function, where that is all that it changes."""

import ast
import functools
import marshal
from collections.abc import Mapping
from types import CodeType

from headcheck.engine.compiling import parse, quiet_compile
from headcheck.engine.model import Swap
from headcheck.engine.reach import Function, Probes, insert_probe, is_jitted, outer_functions

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)


def _same_syntax(one: object, other: object) -> bool:
    """Are two syntax trees equal, wherever they stand in the file?"""
    pending = [(one, other)]
    while pending:
        one, other = pending.pop()
        if type(one) is not type(other):
            return False
        if isinstance(one, ast.AST):
            pending += [(getattr(one, name, None), getattr(other, name, None)) for name in one._fields]
        elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
            pending += zip(one, other, strict=True)
        elif one != other:
            return False
    return True


def _defaults(function: Function) -> Mapping[int | str, ast.expr]:
    """The default values, each by its place in `__defaults__` or in `__kwdefaults__`."""
    named = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    found: dict[int | str, ast.expr] = dict(enumerate(function.args.defaults))
    return found | {argument.arg: value for argument, value in named if value is not None}


def _header(function: Function) -> list[object]:
    """All that running the `def` statement makes visible, but for the default values."""
    arguments = function.args
    return [
        *(type(function).__name__, function.name, function.decorator_list, function.returns),
        *(arguments.posonlyargs, arguments.args, arguments.vararg, arguments.kwonlyargs, arguments.kwarg),
        *(list(_defaults(function)), ast.get_docstring(function, clean=False)),
        getattr(function, "type_params", None),
    ]


def _changed_defaults(old: Function, new: Function) -> dict[int | str, object] | None:
    """The new values of the defaults that differ, or None unless they are and were plain constants."""
    changed: dict[int | str, object] = {}
    for (place, before), after in zip(_defaults(old).items(), _defaults(new).values(), strict=True):
        if not _same_syntax(before, after):
            try:
                values = [ast.literal_eval(before), ast.literal_eval(after)]
            except (ValueError, TypeError):
                return None
            mangled = isinstance(place, str) and place.startswith("__")
            if mangled or not all(isinstance(value, _IMMUTABLE) for value in values):
                return None
            changed[place] = values[1]
    return changed


def _find(code: CodeType, name: str, line: int) -> CodeType | None:
    """The function of this name and first line, which may be inside its class."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            if (inner.co_name, inner.co_firstlineno) == (name, line):
                return inner
            if found := _find(inner, name, line):
                return found
    return None


class Swaps:
    """Compiles the one function that a variant changes, which costs a fraction of its whole module."""

    def __init__(self, probes: Probes) -> None:
        self._probes = probes
        self.of = functools.lru_cache(maxsize=64)(self._of)

    def _of(self, name: str, source: str, probed: bool) -> Swap | None:
        """The swap that turns a module of the reference into `source`, or None if there is none."""
        module = self._probes.modules[name]
        for old, owner in module.functions:
            start, end = module.span(old)
            stop = len(source) - len(module.source[end:])
            if (
                start <= stop
                and source.startswith(module.source[:start])
                and source[stop:] == module.source[end:]
            ):
                return None if is_jitted(old) else self._compile(name, old, owner, source[start:stop], probed)
        return None

    def _compile(self, name: str, old: Function, owner: str, text: str, probed: bool) -> Swap | None:
        module, line = self._probes.modules[name], min(part.lineno for part in (old, *old.decorator_list))
        # The class gives private names their prefix, and `super()` its cell.
        holder = f"class {owner}:\n" if owner else "if 1:\n"
        if not old.col_offset:
            holder = ""
        try:
            tree = parse("\n" * (line - 1 - holder.count("\n")) + holder + text)
            statements = vars(tree.body[0])["body"] if holder and len(tree.body) == 1 else tree.body
            if len(statements) != 1 or not isinstance(statements[0], Function):
                return None
            new, _ = next(outer_functions(tree))
            if not _same_syntax(_header(old), _header(new)):
                return None
            if probed:
                insert_probe(new.body, self._probes.entry_of(name, old), new.lineno)
            tree.body[:0] = [s for s in module.tree.body if getattr(s, "module", None) == "__future__"]
            code = _find(quiet_compile(tree, f"<{name}>"), old.name, line)
        except SyntaxError:
            return None
        defaults = _changed_defaults(old, new)
        return None if code is None or defaults is None else Swap(name, line, marshal.dumps(code), defaults)
