"""Digest the code under test function by function, so that a result outlasts edits to the others."""

import ast
from collections.abc import Mapping

from headcheck.engine.cache import digest
from headcheck.engine.compiling import parse
from headcheck.engine.reach import Function, units


def unit_digests(modules: Mapping[str, str]) -> dict[str, str]:
    """A digest for each of `reach.units`: a function's text, or all of a module but its functions' bodies."""
    digests = {}
    for module, source in modules.items():
        lines = source.split("\n")
        for name, node in list(units(module, parse(source))):
            if isinstance(node, Function):
                digests[name] = digest(lines[node.lineno - 1 : node.end_lineno])
                # Without being run, a function shows its signature, its docstring and whether it yields.
                yields = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node))
                node.body = [ast.Expr(ast.Constant(f"{yields} {ast.get_docstring(node, clean=False)}"))]
                continue
            try:
                digests[name] = digest(ast.dump(node))
            except RecursionError:
                digests[name] = digest(source)
    return digests
