import ast
import sys
import sysconfig
from pathlib import Path

from headcheck.support.imports import after_import, imported_names

SOURCE = '''\
"""import in_a_docstring"""
import a.b as c, d  # import in_a_comment
text = "import in_a_string"; from e import (f,  # )
    g)
from .h import i
from j import *
def function():
    yield from k
    if text: import l
try:
    import m
finally: pass
if typing.TYPE_CHECKING:
    import n
import o
'''


def test_imports_are_found_and_words_are_not():
    eager = {"a", "a.b", "d", "e", "e.f", "e.g", "j", "m", "o"}
    assert imported_names(SOURCE, eager=True) == eager
    assert imported_names(SOURCE) == eager | {"l", "n"}
    assert imported_names(SOURCE, "p/q.py") - imported_names(SOURCE) == {"p", "p.h", "p.h.i"}


def test_it_finds_what_the_parser_does():
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[c-i]*.py")):
        source, expected = file.read_text("utf-8"), set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                expected |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                expected.add(node.module.partition(".")[0])
        assert {name for name in imported_names(source) if "." not in name} == expected, file


def test_an_action_follows_the_import(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    after_import("imported_late", lambda module: seen.append(module.VALUE))
    assert seen == []
    __import__("imported_late")
    del sys.modules["imported_late"]
    assert seen == [1]
