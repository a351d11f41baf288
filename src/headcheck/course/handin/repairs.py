"""Take out of a Python file the lines that only a notebook or a direct run could have wanted."""

import ast
import re

from headcheck.course.handin import syntax
from headcheck.course.handin.draft import HandedIn
from headcheck.engine.compiling import parse
from headcheck.support.names import listed

MAX_NOTEBOOK_LINES = 200  # taken out of one file or cell
MAX_PARSED = 2**24  # characters, as the source is parsed again for each

# A shell line, a magic, a request for help, a command typed without its `!`, or a Markdown fence.
_NOT_PYTHON = re.compile(
    r"(\s*)(?:%time +(?P<timed>.+)|(?:[\w, ]+= *)?[!%].*"
    r"|\?.*|[\w.]+\?+ *|(?:pip3?|conda|cd|ls|pytest) .*|```\w*)"
)
_RUNNERS = ("unittest.main", "pytest.main", "pytest.console_main")
_NOTEBOOK_ONLY = ("google.colab", "ipytest", "import_ipynb", "nbimporter")


def without_magics(source: str) -> tuple[str, list[int]]:
    """The source with `pass` for each shell line and magic, and the numbers of those lines.

    Only a line at which Python's parser stops is touched, so a `%` in a string or an expression is safe.
    """
    lines, removed = source.split("\n"), list[int]()
    while len(removed) < min(MAX_NOTEBOOK_LINES, MAX_PARSED // (len(source) + 1)):
        try:
            parse("\n".join(lines))
            break
        except syntax.UNPARSABLE as error:
            at = (getattr(error, "lineno", None) or 0) - 1
        if not 0 <= at < len(lines) or not (found := _NOT_PYTHON.fullmatch(lines[at])):
            break
        removed.append(at + 1)
        continued, lines[at] = lines[at].endswith("\\"), found[1] + (found["timed"] or "pass")
        while continued and not found["timed"] and (at := at + 1) < len(lines):
            continued, lines[at] = lines[at].endswith("\\"), ""
    return "\n".join(lines), removed


def _is_notebook_only(name: str) -> bool:
    return f"{name}.".startswith(tuple(f"{package}." for package in _NOTEBOOK_ONLY))


def _runs_tests(statement: ast.stmt, imported: dict[str, str], tests: set[str]) -> bool:
    """Whether this is a bare `unittest.main()`, `sys.exit(pytest.main())` or `test_merge()`."""
    if not isinstance(statement, ast.Expr | ast.Raise | ast.Assign):
        return False
    match statement:
        case ast.Expr(ast.Call(ast.Name(name))) if name in tests:
            return True
    calls = [syntax.dotted(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return any(".".join([imported.get(n[0], n[0]), *n[1:]]) in _RUNNERS for n in calls if n)


def without_runners(source: str) -> tuple[str, list[int]]:
    """The source without the top-level lines that run its tests or talk to a notebook, and their numbers."""
    body = syntax.statements(source)
    imported = syntax.imported_as(node for node in body if isinstance(node, syntax.Import))
    tests = {node.name for node in body if isinstance(node, syntax.Function) and syntax.is_test(node)}
    notebook = {"get_ipython", *(name for name, origin in imported.items() if _is_notebook_only(origin))}
    edits = []
    for node in body:
        if isinstance(node, syntax.Import):
            unwanted = syntax.binds(node) <= notebook
        else:
            talks = isinstance(node, ast.Expr | ast.Assign) and not notebook.isdisjoint(syntax.reads(node))
            unwanted = talks or _runs_tests(node, imported, tests)
        if unwanted:
            edits.append((node, "pass"))
    return syntax.replace(source, edits), [node.lineno for node, _ in edits]


def repair_sources(draft: HandedIn) -> None:
    """Repair each Python file. One that would still not be valid is left as it is."""
    for path in draft.python():
        source, magics = without_magics(draft.source(path))
        source, runners = without_runners(source)
        if (magics or runners) and syntax.statements(source):
            draft.files[path] = source.encode()
            whys = ("it is not Python", magics), ("it runs the tests itself, or needs a notebook", runners)
            draft.notes += [
                f"{path}, line {listed(map(str, lines))} was left out: {why}. You can remove it."
                for why, lines in whys
                if lines
            ]
