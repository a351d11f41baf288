"""Probes that record which statements a test runs, and so which mutants it reaches."""

import ast
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType

from headcheck.engine.compiling import marshal_tree, parse, quiet_compile
from headcheck.engine.model import FLAGS, Edit, Mutant, ProbePlaces

Function = ast.FunctionDef | ast.AsyncFunctionDef
# What these compile never runs as bytecode, so a probe would be silent or break it.
_JIT = re.compile(r"jit|script|vectorize|compile|cfunc")


@dataclass(frozen=True)
class Site:
    """Where a mutant's change lies, in terms of the reference's probes."""

    probes: frozenset[int]
    # Unless one of the probes is reached, the mutant behaves as the reference does.
    # When false, they only suggest which tests to try first.
    certain: bool
    imported: int  # the probe that says that the module was imported
    names: tuple[str, ...]  # of the functions and classes changed
    in_functions: bool = False  # every edit lies within a function's definition


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        if block := getattr(node, name, None):
            yield block
    for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield part.body


def outer_functions(node: ast.AST, owner: str = "") -> Iterator[tuple[Function, str]]:
    """The functions that no function encloses, each with the name of its class."""
    for statement in itertools.chain.from_iterable(_blocks(node)):
        if isinstance(statement, Function):
            yield statement, owner
        else:
            yield from outer_functions(
                statement, statement.name if isinstance(statement, ast.ClassDef) else owner
            )


def is_jitted(function: Function) -> bool:
    """Does a decorator seem to compile the function, so that its bytecode never runs?"""
    return any(_JIT.search(ast.unparse(decorator)) for decorator in function.decorator_list)


def is_preamble(statement: ast.stmt) -> bool:
    """Is it a docstring or a __future__ import, before which nothing may stand?"""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _probed_blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    if isinstance(node, Function) and is_jitted(node):
        return
    for block in _blocks(node):
        if not isinstance(node, ast.ClassDef):
            yield block
        for statement in block:
            yield from _probed_blocks(statement)


def units(module: str, tree: ast.Module) -> Iterator[tuple[str, ast.Module | Function]]:
    """A module's functions, each with a name that outlasts edits, and then the module, for all the rest."""
    seen: Counter[str] = Counter()
    for function, owner in outer_functions(tree):
        name = f"{module}:{owner}.{function.name}"
        seen[name] += 1
        if not is_jitted(function):
            yield f"{name}#{seen[name]}", function
    yield f"{module}:", tree


def insert_probe(block: list[ast.stmt], number: int, line: int, index: int | None = None) -> None:
    """Put a probe at `index`, by default where the block begins, after any docstring."""
    place = {"lineno": line, "end_lineno": line, "col_offset": 0, "end_col_offset": 0}
    flag = ast.Attribute(ast.Name(FLAGS, ast.Load()), f"p{number}", ast.Store())
    probe = ast.Assign([flag], ast.Constant(1))
    for node in (probe, flag, flag.value, probe.value):
        vars(node).update(place)
    block.insert(len(list(itertools.takewhile(is_preamble, block))) if index is None else index, probe)


def instrument(tree: ast.Module, places: ProbePlaces) -> ast.Module:
    """Put a module's probes into its syntax tree, which an import hook may have added to."""
    for block in [block for function, _ in outer_functions(tree) for block in _probed_blocks(function)]:
        for index, statement in reversed(list(enumerate(block))):
            if (number := places.get((statement.lineno, statement.col_offset))) is not None:
                insert_probe(block, number, statement.lineno, index)
    insert_probe(tree.body, places[0, 0], 1)
    return tree


def _header(statement: ast.stmt) -> str:
    """A statement without the blocks inside it."""
    parts: list[object] = [type(statement), len(list(_blocks(statement)))]
    for name, value in ast.iter_fields(statement):
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, ast.ExceptHandler):
                parts += [item.name, item.type and ast.dump(item.type)]
            elif isinstance(item, ast.match_case):
                parts += [ast.dump(item.pattern), item.guard and ast.dump(item.guard)]
            elif isinstance(item, ast.stmt):
                parts.append(name if item is value[0] else "")
            else:
                parts.append((name, ast.dump(item) if isinstance(item, ast.AST) else item))
    return repr([part for part in parts if part != ""])


def _first_line(statement: ast.stmt) -> int:
    return min(part.lineno for part in (statement, *getattr(statement, "decorator_list", ())))


def _gates(before: ast.Module, after: ast.Module, texts: tuple[str, str]) -> Iterator[ast.stmt]:
    """Statements of `before` of which one must run before `after` can do anything else."""
    old_lines, new_lines = (text.split("\n") for text in texts)

    def written(statement: ast.stmt | None, lines: list[str]) -> object:
        return statement and (statement.col_offset, lines[_first_line(statement) - 1 : statement.end_lineno])

    pending = [(before.body, after.body)]
    while pending:
        old, new = pending.pop()
        pairs = enumerate(itertools.zip_longest(old, new))
        changed = [at for at, (one, other) in pairs if written(one, old_lines) != written(other, new_lines)]
        if not changed:
            continue
        first = changed[0]
        if len(changed) == 1 and len(old) == len(new) and _header(old[first]) == _header(new[first]):
            pending += zip(_blocks(old[first]), _blocks(new[first]), strict=True)
        else:
            yield old[min(first, len(old) - 1)]


def _scopes(code: CodeType) -> Iterator[tuple[str, frozenset[str], int]]:
    """Each function's locals and kind: a change to these is felt without reaching the changed line."""
    if not code.co_name.startswith("<"):
        yield code.co_name, frozenset(code.co_varnames + code.co_cellvars), code.co_flags
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _scopes(constant)


@functools.lru_cache(maxsize=16)
def _parsed_with_scopes(text: str) -> tuple[ast.Module, list[tuple[str, frozenset[str], int]]]:
    tree = parse(text)
    return tree, list(_scopes(quiet_compile(tree, "")))


class ProbedModule:
    """One module of the reference, with a probe number for each statement inside a function."""

    def __init__(self, name: str, source: str, numbers: Iterator[int]) -> None:
        self.source, self.tree = source, parse(source)
        self.offsets = [0, *itertools.accumulate(len(line) + 1 for line in source.split("\n"))]
        self.functions = list(outer_functions(self.tree))
        self.unit_names = {node: unit for unit, node in units(name, self.tree)}
        self.imported = next(numbers)
        self.numbers = {
            (statement.lineno, statement.col_offset): next(numbers)
            for function, _ in self.functions
            for block in _probed_blocks(function)
            for statement in block
            if not is_preamble(statement)
        }

    @property
    def places(self) -> ProbePlaces:
        return self.numbers | {(0, 0): self.imported}

    def number(self, statement: ast.stmt) -> int | None:
        return self.numbers.get((statement.lineno, statement.col_offset))

    def span(self, node: ast.stmt) -> tuple[int, int]:
        """The whole lines of a statement, decorators included."""
        return self.offsets[_first_line(node) - 1], self.offsets[node.end_lineno or node.lineno]

    def entries(self, functions: list[Function]) -> set[int]:
        firsts = (next((n for n in map(self.number, f.body) if n is not None), None) for f in functions)
        return {number for number in firsts if number is not None}

    def within(self, function: Function, edits: list[Edit]) -> set[int] | None:
        """The probes that a run passes on its way to these edits. None if they are felt without that."""
        start, end = self.span(function)
        moved = tuple(Edit(edit.start - start, edit.end - start, edit.text) for edit in edits)
        holder, text = "if 1:\n" if function.col_offset else "", self.source[start:end]
        texts = holder + text, holder + Mutant("", "", moved).apply(text)
        try:
            (old, old_scopes), (new, new_scopes) = map(_parsed_with_scopes, texts)
            if old_scopes != new_scopes:
                return None
        except SyntaxError:
            return None
        shift = function.lineno - next(outer_functions(old))[0].lineno
        gates = [self.numbers.get((g.lineno + shift, g.col_offset)) for g in _gates(old, new, texts)]
        return None if None in gates or not gates else {gate for gate in gates if gate is not None}

    def defined(self, edit: Edit) -> list[str]:
        """The names that a statement outside all functions defines."""
        return [name for start, end, name in self._definitions if start <= edit.start < end]

    @functools.cached_property
    def _definitions(self) -> list[tuple[int, int, str]]:
        found: list[tuple[int, int, str]] = []
        for statement in ast.walk(self.tree):
            if isinstance(statement, ast.ClassDef):
                found.append((*self.span(statement), statement.name))
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
                found += [(*self.span(statement), n.id) for n in names if isinstance(n.ctx, ast.Store)]
        return found

    def users(self, names: list[str]) -> set[int]:
        """The probes that begin the functions that mention one of these names."""
        mention = re.compile(rf"\b({'|'.join(names)})\b")
        found = [
            f for f, owner in self.functions if mention.search(f"{owner} {self.source[slice(*self.span(f))]}")
        ]
        return self.entries(found)


class Probes:
    """Numbers the reference's statements and functions, and compiles code with a probe at either."""

    def __init__(self, modules: Mapping[str, str]) -> None:
        numbers = itertools.count()
        self.modules = {name: ProbedModule(name, source, numbers) for name, source in modules.items()}
        found = (unit for module in self.modules.values() for unit in module.unit_names.values())
        self.units = dict(zip(numbers, found, strict=False))  # the function or module of each entry probe
        self._entries = {unit: number for number, unit in self.units.items()}
        self.at_statements = functools.cache(self._at_statements)
        self.at_entries = functools.lru_cache(maxsize=len(modules) + 64)(self._at_entries)
        self.site = functools.lru_cache(maxsize=256)(self._site)

    def _at_statements(self, opaque: bool) -> dict[str, bytes]:
        """The marshalled code of each module of the reference, with a probe before each statement."""
        return {
            name: marshal_tree(name, instrument(parse(m.source), m.places), opaque)
            for name, m in self.modules.items()
        }

    def _at_entries(self, module: str, source: str, opaque: bool) -> bytes:
        """The marshalled code of any version of a module, with a probe where each of `units` begins."""
        tree = parse(source, f"<{module}>")
        for unit, node in list(units(module, tree)):
            if unit in self._entries:
                insert_probe(node.body, self._entries[unit], getattr(node, "lineno", 1))
        return marshal_tree(module, tree, opaque)

    def entry_of(self, module: str, function: Function) -> int:
        """The number of the probe at the entry of one of the reference's functions."""
        return self._entries[self.modules[module].unit_names[function]]

    def _callers(self, module: ProbedModule, name: str) -> set[int]:
        """The probes that begin the functions that mention a jitted function, or a jitted user of it."""
        names = [name]
        for known in names:
            for function, _ in module.functions:
                text = module.source[slice(*module.span(function))]
                if is_jitted(function) and function.name not in names and re.search(rf"\b{known}\b", text):
                    names.append(function.name)
        return {number for other in self.modules.values() for number in other.users(names)}

    def _site(self, mutant: Mutant) -> Site:
        if mutant.others:  # its parts only suggest which tests to try first
            sites = [self._site(Mutant(p.id, p.module, p.edits)) for p in (mutant, *mutant.others)]
            near = frozenset(probe for site in sites for probe in site.probes)
            return Site(near, False, sites[0].imported, tuple(name for site in sites for name in site.names))
        module = self.modules[mutant.module]
        probes: set[int] = set()
        names: list[str] = []
        certain, jitted, loose = True, False, list(mutant.edits)
        for function, owner in module.functions:
            start, end = module.span(function)
            if edits := [edit for edit in loose if start <= edit.start < end and edit.end <= end]:
                loose = [edit for edit in loose if edit not in edits]
                found = module.within(function, edits)
                certain = certain and found is not None
                probes |= module.entries([function]) if found is None else found
                if is_jitted(function):  # it has no probes, so the tests of its callers go first
                    jitted = True
                    probes |= self._callers(module, function.name)
                names += filter(None, (function.name, owner))
        for edit in loose:
            defined = module.defined(edit)
            probes |= module.users(defined) or {
                number for other in self.modules.values() if defined for number in other.users(defined)
            }
            names += defined
        return Site(
            frozenset(probes), certain and not loose, module.imported, tuple(names), not (loose or jitted)
        )
