"""The structural operators, and what is muted as noise."""

import textwrap

import pytest

from headcheck import api
from headcheck.gate.finding.candidates import candidates
from headcheck.gate.reporting.summary import short_form
from headcheck.mutants.operators.source import Source


def changes(source):
    source = textwrap.dedent(source)
    found = [c for c in candidates("m", Source(source)) if not c.redundant]
    return [(c.operator[11:], source[c.start : c.end], c.text) for c in found if c.origins == ("structural",)]


def listed(project, source, settings="", **keywords):
    project.write({"m.py": source, "pyproject.toml": f"[tool.headcheck]\n{settings}"})
    return [short_form(entry) for entry in api.list_mutants(source="m.py", **keywords).mutants]


def test_each_operator():
    source = """
        def withdraw(account, amount, audit):
            if account.frozen:
                raise PermissionError("frozen")
            audit.flush()
            account.balance -= amount
            return amount
    """
    assert changes(source) == [
        ("condition", "account.frozen", "False"),
        ("condition", "account.frozen", "True"),
        ("raise", 'raise PermissionError("frozen")', "pass"),
        ("call", "audit.flush()", "pass"),
        ("statement", "account.balance -= amount", "pass"),
        ("return", "return amount", "return None"),
    ]


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ("return a < b", ["return False", "return True"]),
        ("return 3", []),
        ("while a: a = a.next", ["False", "pass"]),
        ("while True: pass", []),
        ("if[a]: raise", [" False", " True", "pass"]),
        ("if c := a: yield c", ["(c := a) and False", "(c := a) or True", "pass"]),
        ("c = [x for x in a if x]", ["False", "True"]),
        ("c = 1; b = 2; c = 3", ["pass", "pass"]),
        ("try: c = 1\n except E: c = 2", []),
        ("del a[b]; del b", ["pass"]),
        ("if sys.version_info >= (3, 12): c = 1", []),
        ("raise NotImplementedError", []),
        ("return", []),
    ],
)
def test_what_is_changed(body, texts):
    assert [text for _, _, text in changes(f"def f(a, b):\n {body}\n")] == texts


def test_a_condition_that_guards_only_a_log_is_left_alone(project):
    source = "def f(a, loud):\n    if loud:\n        log.info('at %s', a)\n    if a:\n        a.go()\n"
    assert listed(project, source) == ["if False:", "if True:", "pass"]


@pytest.mark.parametrize(
    "alias",
    [
        'Either = int | typing.Callable[["Thing"], bool]',
        "Simple = int | str",
        "maybe = Thing | None",
        "Node = ast.FunctionDef | Thing",
        'Rows = Sequence["Row"]',
        "Vector = np.ndarray",
    ],
)
def test_a_type_alias_gets_no_mutant(project, alias):
    assert listed(project, alias) == []


@pytest.mark.parametrize(
    "value", ["Both = READ | WRITE", "Warm = Colour.Red | Colour.Amber", "FLAGS = re.I | re.M", "cast = int"]
)
def test_a_value_that_looks_like_an_alias_is_mutated(project, value):
    assert listed(project, value)


def test_a_parser_s_help_gets_no_mutant(project):
    call = 'parser.add_argument(\n    name,\n    help="How many",\n    default=1,\n    metavar="N",\n)\n'
    assert listed(project, call) == ["pass", "None,", "(removed)", "(removed)", "default=2,", "default=None,"]


OWN_TESTS = """
def negate(n):
    return -n
@pytest.fixture(params=[1])
def one():
    return 1
def check_negate(one):
    assert negate(one) == -1
class Cases(unittest.TestCase):
    def setUp(self):
        self.n = 2
class Link:
    def check_speed(self):
        return 3
"""


@pytest.mark.parametrize(("files", "left"), [("*.py", ["return +n", "return 4"]), ("other.py", None)])
def test_tests_within_a_source_file_get_no_mutant(project, files, left):
    settings = f"[pytest]\npython_files = {files}\npython_functions = check"
    project.write({"m.py": OWN_TESTS, "pytest.ini": settings})
    project.command("--source", "m.py", "--list", "--operators", "mutmut")
    lines = [line.partition("  # ")[2] for line in project.out.splitlines()]
    assert lines == left if left else "assert negate(one) != -1" in lines


SOURCE = "def f(a):\n    self.metrics.count('f', 1)\n    return a + 'x'\n"


@pytest.mark.parametrize(
    ("settings", "gone", "kept"),
    [
        ("ignore-operators = 'mutmut.string'", "return a + 'X'", "return a - 'x'"),
        ("ignore-operators = ['structural.call']", "pass", "return None"),
        ("ignore-calls = ['count']", "self.metrics.count('f', 2)", "return None"),
        ("ignore-calls = ['metrics.*']", "pass", "return None"),
        ("ignore-patterns = ['^\\s*return']", "return a - 'x'", "pass"),
    ],
)
def test_the_settings_mute_mutants(project, settings, gone, kept):
    assert {gone, kept} <= set(listed(project, SOURCE))
    assert {gone, kept} & set(listed(project, SOURCE, settings)) == {kept}


def test_a_muted_mutant_that_a_list_names_is_not_stale(calc):
    (entry,) = api.list_mutants(only="calc.times").mutants
    calc.write({"e.toml": f'"{entry["id"]}" = "a reason"'})
    calc.edit("pyproject.toml", "repeats", "ignore-patterns = ['[*]']\nrepeats")
    report = calc.report("--equivalents", "e.toml")
    assert report["passed"] and len(report["mutants"]) == 1


BEFORE = """
def scale(values, factor=2):
    total = sum(v * factor for v in values)
    low, high = min(values), max(values)
    return total / (high - low)

def double(values):
    return scale(values, factor=2)
"""


def fingerprints(source):
    return [candidate.fingerprint for candidate in candidates("m", Source(source))]


def test_fingerprints_outlast_renaming_and_nothing_else():
    before = fingerprints(BEFORE)
    assert len(set(before)) == len(before)
    renamed = (
        BEFORE.replace("factor", "k").replace("total", "mass").replace("low", "a").replace("values", "xs")
    )
    assert fingerprints(renamed) == before
    assert set(before) < set(fingerprints(renamed.replace("    mass =", "    extra = 1\n    mass =")))
    assert fingerprints(BEFORE.replace("(high - low)", "(low - high)")) != before
