"""Part a script that holds both an implementation and its tests, so that the tests call the mutants.

Each half keeps the top-level statements that it needs, on their own line numbers. What neither needs, such
as a plot or a training loop, is left out.
"""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath

from headcheck.course.handin import syntax
from headcheck.course.handin.draft import HandedIn
from headcheck.course.handin.names import identifier

_PYTEST_NAMES = re.compile(r"(setup|teardown)_?(module|function)|pytest(mark|_\w+)", re.IGNORECASE)
_SETTING = re.compile(r"set_?[a-z]\w*|\w*seed\w*|\w+_profile")  # `torch.manual_seed(0)`, but not `plt.show()`


def _changes(node: ast.stmt, imported: Collection[str]) -> set[str]:
    """The global names whose values a statement alters in place: `CASES.append(1)`, `Net.step = step`."""
    found, pending = set[str](), list[ast.AST]([node])
    while pending:
        part = pending.pop()
        if isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store):
            found.update(syntax.dotted(part)[:1])
        elif isinstance(part, ast.Expr) and isinstance(part.value, ast.Call):
            names = syntax.dotted(part.value.func)
            if len(names) > 1 and (
                names[0] not in imported or (part is node and _SETTING.fullmatch(names[-1]))
            ):
                found.add(names[0])
        if not isinstance(part, syntax.FunctionOrClass):
            pending += ast.iter_child_nodes(part)
    return found


def _needed(
    body: list[ast.stmt], is_root: Callable[[ast.stmt], bool], supplied: Collection[str] = ()
) -> tuple[list[ast.stmt], set[str]]:
    """The root statements with all that they depend on, and the names that those read.

    Names that are `supplied` from elsewhere need no statement.
    """
    imported = syntax.imported_as(body)
    gives = {node: (syntax.binds(node) | _changes(node, imported)).difference(supplied) for node in body}
    kept, read = set[ast.stmt](), set[str]()
    new = [node for node in body if is_root(node) or "*" in gives[node] or _is_future(node)]
    while new:
        kept.update(new)
        read = read.union(*map(syntax.reads, new))
        new = [node for node in body if node not in kept and gives[node] & read]
    return [node for node in body if node in kept], read


def _is_future(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _is_for_pytest(node: ast.stmt) -> bool:
    decorators = [getattr(each, "func", each) for each in getattr(node, "decorator_list", ())]
    is_fixture = any(syntax.dotted(each)[-1:] == ["fixture"] for each in decorators)
    return is_fixture or syntax.is_test(node) or any(map(_PYTEST_NAMES.fullmatch, syntax.binds(node)))


def implementation_of(script: str, names: Collection[str], module: str) -> str:
    """The statements that define these names, with what they need."""
    body = [
        node
        for node in syntax.statements(script)
        if not (isinstance(node, ast.ImportFrom) and node.module == module and node.names[0].name == "*")
    ]
    imported = syntax.imported_as(body)
    kept, _ = _needed(
        body, lambda node: not (syntax.binds(node) | _changes(node, imported)).isdisjoint(names)
    )
    return syntax.keep_only(script, kept)


def tests_of(script: str, public: Mapping[str, str]) -> str:
    """The tests with what they need, importing the assignment's names in place of defining them."""
    body = syntax.statements(script)
    defined = {node.name for node in body if isinstance(node, syntax.FunctionOrClass)}
    supplied = {*public} - (set[str]().union(*map(syntax.binds, body)) - defined)
    kept, read = _needed(
        body, lambda node: _is_for_pytest(node) and not syntax.binds(node) & supplied, supplied
    )
    lines = syntax.keep_only(script, kept).split("\n")
    if used := sorted(read & supplied):
        added = "; ".join(f"from {public[name]} import {name}" for name in used)
        first = next(node for node in kept if not _is_future(node))
        at = syntax.first_line(first) - 1
        if at and not lines[at - 1]:
            lines[at - 1] = added
        else:
            lines[at] = added + ("; " if isinstance(first, syntax.Import) else "\n") + lines[at]
    return "\n".join(lines)


def add_tests(draft: HandedIn, path: PurePosixPath, script: str) -> PurePosixPath:
    """Add the tests of the script at `path` as a file beside it."""
    name = f"test_{identifier(path.stem).removeprefix('test_')}.py"
    return draft.add(path.with_name(name), tests_of(script, draft.public).encode())


def _has_an_oracle(draft: HandedIn, path: PurePosixPath, names: set[str]) -> bool:
    """Whether a test file's own definitions of these names are there to compare the module with."""
    if draft.imports_module(path) or re.search(rf"import\w*\(['\"]{draft.module}['\"]", draft.source(path)):
        return True
    by_fixture = any(p.name == "conftest.py" and draft.imports_module(p) for p in draft.python())
    return by_fixture and 2 * len(names) < len(draft.public)


def split_mixed_files(draft: HandedIn) -> None:
    """Part each `.py` file whose tests call definitions of its own in place of the assignment's module."""
    module = draft.module
    for path in filter(draft.has_tests, draft.python()):
        body, script = draft.body(path), draft.source(path)
        if not (names := draft.written(body)) or _has_an_oracle(draft, path, names):
            continue
        is_copy = names <= draft.written_in(other for other in draft.python() if other != path)
        if module in (path.stem, path.parent.name) or not (is_copy or path.stem.startswith("test")):
            helpers = [
                n.name for n in body if isinstance(n, syntax.FunctionOrClass) and not _is_for_pytest(n)
            ]
            draft.files[path] = implementation_of(script, {*draft.public, *helpers}, module).encode()
            tests = add_tests(draft, path, script)
            draft.notes.append(
                f"The tests in {path} were read as {tests.name}. Give them a file of their own."
            )
            continue
        draft.files[path] = tests_of(script, draft.public).encode()
        note = f"The tests in {path} were run on {module}, and not on the definitions beside them"
        if not is_copy and not draft.written_in(draft.python()):
            code = implementation_of(script, draft.public, module).encode()
            note += f", which were read as {draft.add(path.with_name(f'{module}.py'), code).name}"
        draft.notes.append(f"{note}. Import them from {module}.")
