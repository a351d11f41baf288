"""From source to mutants: mutmut's part, what is left out, and the ids."""

import ast
import textwrap

import libcst as cst
import pytest
from mutmut.mutation.mutators import mutation_operators

from headcheck.gate.finding import adapter
from headcheck.gate.finding.candidates import candidates
from headcheck.gate.finding.ignored import ignored_lines
from headcheck.mutants.operators.source import Source
from headcheck.support.errors import UsageError

AWKWARD = """
class Größe:
\tdef f(self, a, *rest):
\t\tnaïve = dict(é=1,  # why
\t\t    b=[a.lower(), -a, lambda: a.split(",", 1)],
\t\t)
\t\ta += (not a) if a in rest else (
\t\t\ta is None
\t\t)
\t\tfor b in rest:
\t\t\tif b < 2 <= a and \\
\t\t\t   b: continue
\t\t\tbreak
\t\tmatch a:
\t\t\tcase 1:
\t\t\t\treturn g('''x
  y''', f"{a + 1}", True)

\t\t\tcase "Bb":
\t\t\t\treturn 2
\t\t\tcase _: return ~a"""


def listed(project, source, *arguments):
    """The mutated lines that --list prints."""
    project.write({"m.py": source, "pytest.ini": ""})
    assert project.command("--source", "m.py", "--list", "--operators", "mutmut,tensor", *arguments) == 0, (
        project.err
    )
    return [line.partition("  # ")[2] for line in project.out.splitlines()]


def ids(source):
    return {(c.function, c.text): c.id for c in candidates("m", Source(textwrap.dedent(source)))}


def test_mutmut_s_internals_are_where_we_left_them():
    """If this fails after an upgrade, mend adapter.py and move the bounds in pyproject.toml."""
    assert all(isinstance(kind, type) and callable(operator) for kind, _, operator in mutation_operators)
    assert {name for name, _ in adapter.rewrites(AWKWARD)} == {name for _, name, _ in mutation_operators}
    assert list(adapter.rewrites("x = f(a, 1)")) == [
        ("assignment", (4, 11, "None")),
        ("argument.removal", (6, 7, "None")),
        ("argument.removal", (9, 10, "None")),
        ("argument.removal", (6, 9, "")),
        ("argument.removal", (7, 10, "")),
        ("number", (9, 10, "2")),
    ]


def test_each_edit_gives_the_tree_that_mutmut_made():
    module = cst.parse_module(AWKWARD)
    expected = [
        ast.dump(ast.parse(module.deep_replace(node, new).code))
        for node in adapter._nodes(module)
        for kind, _, operator in mutation_operators
        if isinstance(node, kind)
        for new in operator(node)
    ]
    edited = [AWKWARD[:start] + text + AWKWARD[end:] for _, (start, end, text) in adapter.rewrites(AWKWARD)]
    assert [ast.dump(ast.parse(text)) for text in edited] == expected


def test_constants_and_decorated_functions_are_reached(project):
    source = """
        LIMIT = 3
        class A:
            size = 7
            @property
            def p(self): return 10
            @staticmethod
            @cache(maxsize=1)
            def s(): return 20
    """
    expected = [
        "LIMIT = 4",
        "LIMIT = None",
        "size = 8",
        "size = None",
        "def p(self): return 11",
        "def s(): return 21",
    ]
    assert listed(project, source) == expected


def test_wording_and_declarations_get_no_mutants(project):
    source = """
        "A module."
        __all__ = ["f"]
        T = TypeVar("T")
        Pair = tuple[int, "str"]
        log = logging.getLogger("m")
        ADVICE = "try again"
        if TYPE_CHECKING:
            X = 1
        def refuse(what):
            raise ValueError(f"bad {what}: " + ADVICE)
        def f(a: Literal[1]) -> "str":
            "Does little."
            message = "no %s" % a
            log.warning("saw %s", a, exc_info=True)
            assert a, "empty"
            try:
                refuse("a")
            finally:
                warnings.warn("old", stacklevel=2)
                raise TypeError(message)
    """
    assert listed(project, source) == []


def test_what_an_error_carries_beside_its_words_is_mutated(project):
    source = 'def f(key):\n    result = work(1)\n    log.info(result)\n    raise HttpError(404, "gone")\n'
    lines = listed(project, source)
    assert {'raise HttpError(405, "gone")', "result = work(2)"} <= set(lines)
    assert not any("XX" in line for line in lines)


def test_changes_that_mean_the_same_are_one_mutant_or_none(project):
    assert listed(project, "def f():\n    return 2 + 2\n") == ["return 3 + 2", "return 2 - 2"]
    assert listed(project, "def f(a):\n    return 4 * 1 + a\n").count("return 4 / 1 + a") == 1
    assert "return 2 * 2" not in listed(project, "def f():\n    return 2 ** 2\n")


@pytest.mark.parametrize(
    ("body", "gone", "kept"),
    [
        ("torch.einsum('ij->i', x)", "'IJ->I'", "None"),
        ("reduce(x, 'i j -> i', 'sum')", "XX", "'mean'"),
        ("float('-inf')", "'-INF'", "XX"),
        ("open(x, encoding='utf-8')", "UTF", "XX"),
        ("torch.cat(x, dim=0)", "torch.cat(x)", "dim=1"),
        ("g(x, by=2), g(x, by=3)", "g(x), g(x, by=3)", "g(x, by=2), g(x)"),
        ("range(0, x), range(1, x)", "range(x), range(1, x)", "range(0, x), range(x)"),
        ("(x.sum(dim=1) > 0).all(), x.sum(dim=2).all(0)", "1, keepdim", "2, keepdim"),
    ],
)
def test_no_mutant_is_equivalent_by_construction(project, body, gone, kept):
    lines = "\n".join(listed(project, f"import torch\ndef g(x, by=2): x\ndef f(x):\n    return {body}\n"))
    assert gone not in lines and kept in lines


def test_no_gradient_is_cut_where_torch_tracks_none(project):
    source = """
        import torch
        class Square(torch.autograd.Function):
            def forward(ctx, x: torch.Tensor): return x * x
            def backward(ctx, g: torch.Tensor): return g * g
    """
    assert [line for line in listed(project, source) if "detach" in line] == [
        "def backward(ctx, g: torch.Tensor): return (g * g).detach()"
    ]


@pytest.mark.parametrize(
    ("imported", "call"),
    [
        ("from util.checks import need", "need"),
        ("from util import need", "need"),
        ("from util import checks", "checks.need"),
    ],
)
def test_a_message_is_followed_into_a_helper_of_another_module(project, imported, call):
    helper = "def need(ok, key, why):\n    if not ok[key]:\n        raise ValueError(why)\n"
    project.write({"util/checks.py": helper, "util/__init__.py": "from .checks import need"})
    lines = "\n".join(listed(project, f"{imported}\ndef f(x):\n    {call}(x, 'key', 'why')\n"))
    assert "XXkeyXX" in lines and "XXwhyXX" not in lines


def test_both_origins_are_kept_for_a_mutant_that_both_make():
    found = candidates("m", Source("import torch\ndef f(x):\n    x.requires_grad_(True)\n"))
    assert [(c.operator, c.origins) for c in found if c.text == "False"] == [
        ("tensor.requires-grad", ("mutmut", "tensor"))
    ]


def test_ids_outlast_other_edits_moves_and_formatting():
    before = ids("def f(a):\n    b = g(a, 'k')\n    return a + 5\n")
    after = ids(
        """
        import os
        def new(): return 7
        def f(a):
            "Now documented."
            print()
            b = g(
                a,  # the input
                "k",
            )
            return (a + 5)
        """
    )
    assert set(before.values()) < set(after.values())
    assert ids("def f(a):\n    return a + 6\n")["f", "-"] != before["f", "-"]


@pytest.mark.parametrize(
    ("body", "gone"),
    [
        ("if a:\n  g()\n  return None", "pass"),
        ("with a:\n  return\nreturn None", "pass"),
        ("for b in a:\n  if b:\n    continue", "pass"),
        ("while a:\n  break", "return"),
        ("while 1:\n  yield", "2"),
        ("return a\nb = -a", "+"),
        ("if not a in b:\n  yield", "not "),
    ],
)
def test_a_change_with_no_effect_is_redundant(body, gone):
    found = candidates("m", Source("def f(a):\n" + textwrap.indent(body, " ")))
    assert any(c.redundant for c in found if c.text == gone)


@pytest.mark.parametrize(
    "body",
    [
        "for b in a:\n  return",
        "try:\n  return\nexcept E:\n  b = 0\nelse:\n  b = 1",
        "try:\n  b = 0\nfinally:\n  return",
        "for b in a:\n  for c in b:\n    break",
        "while a:\n  break\nb = 1",
    ],
)
def test_a_jump_that_skips_something_is_not(body):
    assert not any(c.redundant for c in candidates("m", Source("def f(a):\n" + textwrap.indent(body, " "))))


PORT = """
import re


def port(text):
    if not text or not (found := re.match(r"\\d+", text)):
        return None
    if len(text) > 5:
        return None
    return int(found[0])
"""


@pytest.mark.parametrize("stored", ["c5694ecb", "5a2fc083"], ids=["Python 3.11", "Python 3.12"])
@pytest.mark.parametrize("kind", ["baseline", "equivalents"])
def test_a_list_of_the_first_release_keeps_its_meaning(project, stored, kind):
    """It named the second `return None` by one id or the other."""
    test = "from m import port\ndef test():\n    assert port('80') == 80 and port('x') is None\n"
    line = f"m.port:{stored}" if kind == "baseline" else f'"m.port:{stored}" = "no test"'
    project.write({"m.py": PORT, "test_m.py": test, "pytest.ini": "", "list.txt": line})
    only = ["--only=c5694ecb", "--only=5a2fc083"]
    report = project.report("--source=m.py", *only, f"--{kind}=list.txt", "--no-explain")
    lines = {entry["id"]: entry["location"]["start"]["line"] for entry in report["mutants"]}
    assert lines == {"m.port:5a2fc083": 7, "m.port:c5694ecb": 9}
    assert report["passed"] and not report["stale"]


def test_repeated_statements_get_ids_of_their_own():
    found = candidates("m", Source("def f(a):\n    a += 1\n    a += 1\n"))
    assert len({candidate.id for candidate in found}) == len(found) == 8


@pytest.mark.parametrize(
    "mark", ["# headcheck: ignore", "# pragma: no mutate", "# pragma: no cover, no mutate"]
)
def test_ignore_comments(mark):
    source = f"""\
a = 1  {mark} (a reason)
b = "{mark}"
c = [
    2,
]  {mark}
def f():  {mark} block
    if a:
        return 3
def g():
    d = 4
    {mark} block
    e = 5
    return e
{mark} start
h = 6
{mark} end
i = 7
"""
    assert set(range(1, 18)) - ignored_lines(Source(source), "m.py") == {2, 9, 10, 17}


def test_an_ignored_line_gets_no_mutant(project):
    assert listed(project, "def f(a):\n    g(-a)  # headcheck: ignore\n    return -a\n") == ["return +a"]


def test_an_unclosed_region_is_refused():
    with pytest.raises(UsageError, match=r"m\.py:2: .* no end"):
        ignored_lines(Source("a = 1\n# headcheck: ignore start\n"), "m.py")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("# coding: latin-1\n" + text.rstrip()).encode("latin-1"),
    ],
)
def test_a_file_as_people_save_it_has_the_same_mutants(project, save):
    source = "def f(a):\n\x0c\n    return 'é', a + 1\n"
    assert listed(project, save(source)) == listed(project, source.encode()) != []
