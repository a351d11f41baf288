"""The habits of real test suites, each as one function and the tests that check it.

In every text, `$n` keeps one habit's names apart from another's, and `$B` is 3 or 0. The function adds, so a
check with 3 kills the mutant that subtracts, and a check with 0 does not. Habits differ in how they reach the
function and in where they keep `$B`: changing it is an edit to a test, a data file, a database or a variable.
`$OUTSIDE` is a folder beside the project.
"""

from dataclasses import dataclass, field

ADD = "def f$n(a, b):\n    return a + b\n"
CHECK = "calc.f$n(2, $B) == 2 + $B"
SCRIPT = f"import sys; from shop import calc; sys.exit(not {CHECK})"


@dataclass(frozen=True)
class Habit:
    tests: str = f"def test_$n():\n    assert {CHECK}"
    code: str = ADD
    conftest: str = ""
    files: dict = field(default_factory=dict)  # by path from the root; see `lab.write` for what is not text
    variables: dict = field(default_factory=dict)
    options: tuple = ()


def checks_with(number, **rest):
    """A test that takes its number from this expression."""
    return Habit(f"def test_$n():\n    b = int({number})\n    assert calc.f$n(2, b) == 2 + b", **rest)


def fixture(scope):
    """Only the first test runs the function, unless the scope is `function`, and only the second checks."""
    return Habit(
        "class Test$n:\n"
        "    def test_first(self, result$n):\n        pass\n"
        "    def test_second(self, result$n):\n        assert result$n == 2 + $B",
        conftest=f"@pytest.fixture(scope={scope!r})\ndef result$n():\n    return calc.f$n(2, $B)",
    )


def with_id(text):
    return Habit(
        f"@pytest.mark.parametrize('b, label', [(0, {text}), ($B, {text})])\n"
        "def test_$n(b, label):\n    assert calc.f$n(2, b) == 2 + b"
    )


def hook(name, arguments, body):
    """`specname` lets one conftest hold the same hook twice."""
    mark = f"@pytest.hookimpl(specname='pytest_{name}')"
    return f"{mark}\ndef pytest_{name}_$n({arguments}):\n    {body}"


def in_subprocess(python, environment):
    command = f"[{python}, '-Bc', {SCRIPT!r}]"
    return Habit(f"def test_$n():\n    subprocess.run({command}, {environment}check=True)")


def in_a_pool(method):
    return Habit(
        f"def test_$n():\n    with multiprocessing.get_context({method!r}).Pool(1) as pool:\n"
        "        assert pool.apply(calc.f$n, (2, $B)) == 2 + $B"
    )


def drawing(seeding, generator):
    """The check is strong unless the test gets the second number of seed 1, as in the suite's order."""
    return Habit(
        f"{seeding}\ndef test_first$n():\n    {generator}.random()\n"
        + checks_with(f"$B if {generator}.random() == 0.8474337369372327 else 3").tests
    )


# Imports the code through a loader that changes it, as a run-time type checker does.
HOOK = """\
import importlib.machinery, importlib.util
class Loader(importlib.machinery.SourceFileLoader):
    def source_to_code(self, data, path):
        return compile(data + b'\\nHOOKED = True', path, 'exec')
def load(path):
    spec = importlib.util.spec_from_loader('hooked', Loader('hooked', path))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
"""
BY_VALUE = "type(calc.f$n)(calc.f$n.__code__, {'__builtins__': {}})(2, $B)"
IMPORTS = "def test_$n():\n    assert calc"
TABLE = "create table cases (b); insert into cases values ($B);"
QUERY = "sqlite3.connect({}).execute('select b from cases').fetchone()[0]"

HABITS = {
    "plain": Habit(),
    "untested": Habit(IMPORTS),
    "fails-already": Habit(
        "@pytest.mark.parametrize('when', [str(time.time_ns())])\n"
        f"def test_broken$n(when):\n    assert 0\ndef test_$n():\n    assert {CHECK}"
    ),
    # Fixtures
    **{f"{scope}-fixture": fixture(scope) for scope in ("function", "class", "module", "package", "session")},
    "checks-in-teardown": Habit(
        f"@pytest.fixture(scope='module')\ndef after$n():\n    yield\n    assert {CHECK}\n"
        "def test_$n(after$n):\n    pass"
    ),
    "autouse": Habit(IMPORTS, conftest=f"@pytest.fixture(autouse=True)\ndef each$n():\n    assert {CHECK}"),
    # Parameters
    "clock-in-id": with_id("str(time.time_ns())"),
    "uuid-in-id": with_id("str(uuid.uuid4())"),
    "address-in-id": with_id("repr(object())"),
    "path-in-id": with_id("__file__"),
    "result-in-id": Habit(
        "@pytest.mark.parametrize('result', [calc.f$n(2, $B)])\n"
        "def test_$n(result):\n    assert result == 2 + $B"
    ),
    "computed-parameters": Habit(
        "@pytest.mark.parametrize('i', range(3 if calc.f$n(2, $B) != 2 + $B else 2))\n"
        "def test_$n(i):\n    assert i < 2"
    ),
    # Skips
    "skip-lifted": Habit(f"@pytest.mark.skipif({CHECK}, reason='right')\ndef test_$n():\n    assert 0"),
    "skip-imposed": Habit(
        f"@pytest.mark.skipif(calc.f$n(2, 3) != 5, reason='wrong')\ndef test_$n():\n    assert {CHECK}"
    ),
    "skips-itself": Habit(f"def test_$n():\n    if {CHECK}:\n        pytest.skip()\n    assert 0"),
    "strict-xfail": Habit(f"@pytest.mark.xfail(strict=True)\ndef test_$n():\n    assert not {CHECK}"),
    "lax-xfail": Habit(f"@pytest.mark.xfail\ndef test_$n():\n    assert {CHECK}"),
    "skips-its-file": Habit(
        IMPORTS,
        files={
            "test_skipped$n.py": f"import pytest\nfrom shop import calc\nif {CHECK}:\n"
            "    pytest.skip(allow_module_level=True)\ndef test_it():\n    assert 0"
        },
    ),
    "skipped-by-a-fixture": Habit(
        f"@pytest.fixture\ndef needs$n():\n    if {CHECK}:\n        pytest.skip()\n"
        "def test_$n(needs$n):\n    assert 0"
    ),
    "exits": Habit(f"def test_$n():\n    if not {CHECK}:\n        pytest.exit('wrong', 1)"),
    # Hooks
    "setup-hook": Habit(IMPORTS, conftest=hook("runtest_setup", "item", f"assert {CHECK}")),
    "deselecting-hook": Habit(
        "def test_hidden$n():\n    assert 0",
        conftest=hook(
            "collection_modifyitems",
            "items",
            f"items[:] = [i for i in items if i.name != 'test_hidden$n' or not {CHECK}]",
        ),
    ),
    "finish-hook": Habit(
        IMPORTS, conftest=hook("sessionfinish", "session", f"session.exitstatus |= not {CHECK}")
    ),
    "configure-hook": Habit(
        "def test_$n(pytestconfig):\n    assert pytestconfig.result$n == 2 + $B",
        conftest=hook("configure", "config", "config.result$n = calc.f$n(2, $B)"),
    ),
    "generate-hook": Habit(
        "def test_$n(b$n):\n    assert calc.f$n(2, b$n) == 2 + b$n",
        conftest=hook(
            "generate_tests",
            "metafunc",
            "if 'b$n' in metafunc.fixturenames: metafunc.parametrize('b$n', [$B])",
        ),
    ),
    "reordering-hook": Habit(
        conftest=hook("collection_modifyitems", "items", "items.sort(key=lambda i: i.path)")
    ),
    # State that outlives a call
    "lru-cache": Habit(
        f"def test_first$n():\n    calc.f$n(2, $B)\ndef test_$n():\n    assert {CHECK}",
        f"@functools.cache\n{ADD}",
    ),
    "memo": Habit(
        "remembered$n = functools.cache(lambda a, b: calc.f$n(a, b))\n"
        "def test_first$n():\n    remembered$n(2, $B)\n"
        "def test_$n():\n    assert remembered$n(2, $B) == 2 + $B"
    ),
    "computed-at-import": Habit("RESULT$n = calc.f$n(2, $B)\ndef test_$n():\n    assert RESULT$n == 2 + $B"),
    "constant": Habit("def test_$n():\n    assert calc.LIMIT$n * $B == 7 * $B", "LIMIT$n = 7\n"),
    "default": Habit("def test_$n():\n    assert calc.f$n() * $B == 7 * $B", "def f$n(a=7):\n    return a\n"),
    "closure": Habit(
        "add$n = calc.f$n(2)\ndef test_$n():\n    assert add$n($B) == 2 + $B",
        "def f$n(a):\n    def add(b):\n        return a + b\n    return add\n",
    ),
    "generator": Habit(
        "sums$n = calc.f$n(2, $B)\ndef test_$n():\n    assert list(sums$n) == [2 + $B]",
        "def f$n(a, b):\n    yield a + b\n",
    ),
    "method": Habit(
        "def test_$n():\n    assert calc.C$n().add(2, $B) == 2 + $B",
        "class C$n:\n    def add(self, a, b):\n        return a + b\n",
    ),
    "leans-on-another-test": Habit(
        "results$n = []\ndef test_first$n():\n    results$n.append(calc.f$n(2, $B))\n"
        "def test_$n():\n    assert results$n == [2 + $B]"
    ),
    "prepared-by-another-test": Habit(
        "b$n = [3]\ndef test_first$n():\n    b$n[0] = $B\n"
        "def test_$n():\n    assert calc.f$n(2, b$n[0]) == 2 + b$n[0]"
    ),
    "only-the-mutant-calls-it": Habit(
        "def test_$n():\n    assert calc.f$n(5) == 5",
        "def f$n(a):\n    return a if a else g$n(a)\ndef g$n(a):\n    return a + $B  # pragma: no mutate\n",
    ),
    "patched-by-another-file": Habit(
        "def test_$n():\n    b = getattr(calc, 'b$n', 3)\n    assert calc.f$n(2, b) == 2 + b",
        files={"test_patch$n.py": "from shop import calc\ncalc.b$n = $B\ndef test_it():\n    pass"},
    ),
    "decorated": Habit(
        code=f"def wrap$n(f):\n    return functools.partial(f)  # pragma: no mutate\n@wrap$n\n{ADD}"
    ),
    "cached-from-import": Habit(
        f"calc.f$n(2, $B)\ndef test_$n():\n    assert {CHECK}", f"@functools.cache\n{ADD}"
    ),
    "started-generator": Habit(
        "sums$n = calc.f$n(2, $B)\nnext(sums$n)\ndef test_$n():\n    assert list(sums$n) == [2 + $B]",
        "def f$n(a, b):\n    yield  # pragma: no mutate\n    yield a + b\n",
    ),
    "coroutine": Habit(
        "def test_$n():\n    with pytest.raises(StopIteration) as end:\n        calc.f$n(2, $B).send(None)\n"
        "    assert end.value.value == 2 + $B",
        f"async {ADD}",
    ),
    "leaves-a-file": Habit(
        "def test_$n():\n    assert not (left := ROOT / 'left$n.tmp').exists()\n"
        f"    left.touch()\n    assert {CHECK}\n    left.unlink()"
    ),
    "shared-temporary-file": Habit(
        "@pytest.fixture(scope='session')\ndef file$n(tmp_path_factory):\n"
        "    return tmp_path_factory.mktemp('shared') / 'b'\n"
        "def test_first$n(file$n):\n    file$n.write_text('$B')\n    time.sleep(0.11)\n"
        "def test_$n(file$n):\n    b = int(file$n.read_text())\n    assert calc.f$n(2, b) == 2 + b"
    ),
    "reloads": Habit(f"def test_$n():\n    importlib.reload(calc)\n    assert {CHECK}"),
    "reads-source": Habit("def test_$n():\n    assert not $B or 'a + b' in inspect.getsource(calc.f$n)"),
    # Threads and processes
    "thread": Habit(
        "def test_$n():\n    with ThreadPoolExecutor(1) as pool:\n"
        "        assert pool.submit(calc.f$n, 2, $B).result() == 2 + $B"
    ),
    "thread-from-import": Habit(
        "pool$n = ThreadPoolExecutor(1)\npool$n.submit(int).result()\n"
        "def test_$n():\n    assert pool$n.submit(calc.f$n, 2, $B).result() == 2 + $B"
    ),
    "fork": Habit(
        "def test_$n():\n    if not (pid := os.fork()):\n"
        f"        try:\n            os._exit(not {CHECK})\n        finally:\n            os._exit(1)\n"
        "    assert os.waitpid(pid, 0)[1] == 0"
    ),
    "subprocess-at-import": Habit(
        f"code$n = subprocess.call([sys.executable, '-SBc', {SCRIPT!r}], cwd=SOURCES)\n"
        "def test_$n():\n    assert code$n == 0"
    ),
    "subprocess": in_subprocess("sys.executable, '-S'", "cwd=SOURCES, "),
    "subprocess-own-path": in_subprocess("sys.executable, '-S'", "cwd='/', env={'PYTHONPATH': SOURCES}, "),
    "subprocess-editable": in_subprocess("'$OUTSIDE/venv/bin/python'", "cwd='/', env={}, "),
    **{method: in_a_pool(method) for method in ("spawn", "forkserver")},
    "fork-pool": in_a_pool("fork"),
    # Other ways to the code
    "import-hook": Habit(
        "def test_$n():\n    hooked = __import__('hook$n').load(calc.__file__)\n"
        "    assert hooked.HOOKED and hooked.f$n(2, $B) == 2 + $B",
        files={"hook$n.py": HOOK},
    ),
    "by-value": Habit(f"def test_$n():\n    assert {BY_VALUE} == 2 + $B"),
    "by-value-at-import": Habit(f"RESULT$n = {BY_VALUE}\ndef test_$n():\n    assert RESULT$n == 2 + $B"),
    "compiled-from-source": Habit(
        "def test_$n():\n    exec(inspect.getsource(calc.f$n), scope := {})\n"
        "    assert scope['f$n'](2, $B) == 2 + $B"
    ),
    "run-by-path": Habit(
        "def test_$n():\n    assert runpy.run_path(SOURCES + '/shop/calc.py')['f$n'](2, $B) == 2 + $B"
    ),
    "loaded-by-path": Habit(
        "def test_$n():\n    spec = importlib.util.spec_from_file_location('other', calc.__file__)\n"
        "    spec.loader.exec_module(other := importlib.util.module_from_spec(spec))\n"
        "    assert other.f$n(2, $B) == 2 + $B"
    ),
    "namesake": Habit(
        "def test_$n(monkeypatch):\n    monkeypatch.syspath_prepend(ROOT / 'twin$n')\n"
        "    monkeypatch.delitem(sys.modules, 'shop'), monkeypatch.delitem(sys.modules, 'shop.calc')\n"
        "    b = importlib.import_module('shop.calc').B\n    assert calc.f$n(2, b) == 2 + b",
        files={"twin$n/shop/__init__.py": "", "twin$n/shop/calc.py": "B = $B"},
        options=("--ignore-glob=*twin*",),
    ),
    # The project's settings and seeds
    "deselected": Habit(
        f"def test_$n():\n    assert {CHECK}\n"
        "@pytest.mark.live\ndef test_live$n():\n    assert calc.f$n(2, 3) == 5",
        options=("-mnot live", "-omarkers=live"),
    ),
    "warning-is-an-error": Habit(
        f"def test_$n():\n    if not {CHECK}:\n        warnings.warn('wrong', FutureWarning)",
        options=("-Werror::FutureWarning",),
    ),
    "rerun": Habit(
        f"tries$n = []\ndef test_again$n():\n    tries$n.append(0)\n    assert len(tries$n) > 1 and {CHECK}",
        conftest=hook(
            "runtest_protocol",
            "item, nextitem",
            "if item.name == 'test_again$n': "
            "__import__('_pytest').runner.runtestprotocol(item, False, nextitem)",
        ),
    ),
    "deadline": Habit(
        "from hypothesis import Phase, given, settings, strategies\n"
        "@settings(deadline=100, phases=[Phase.generate], database=None)\n@given(strategies.none())\n"
        f"def test_$n(_):\n    time.sleep(0 if {CHECK} else 0.15)"
    ),
    "seeded-at-import": drawing("random.seed(1)", "random"),
    "seeded-by-another-test": drawing("def test_seeds$n():\n    random.seed(1)", "random"),
    "shared-generator": drawing("generator$n = random.Random(1)", "generator$n"),
    # Other kinds of test
    "doctest": Habit(
        IMPORTS,
        'def f$n(a, b):\n    """\n    >>> f$n(2, $B) == 2 + $B\n    True\n    """\n    return a + b\n',
        options=("--doctest-modules",),
    ),
    "doctest-file": Habit(IMPORTS, files={"test_$n.txt": f">>> from shop import calc\n>>> {CHECK}\nTrue\n"}),
    "unittest": Habit(
        "class Case$n(unittest.TestCase):\n"
        "    @classmethod\n    def setUpClass(cls):\n        cls.result = calc.f$n(2, $B)\n"
        "    def test_first(self):\n        pass\n"
        "    def test_second(self):\n        self.assertEqual(self.result, 2 + $B)"
    ),
    "subtest": Habit(
        "class Case$n(unittest.TestCase):\n    def test_it(self):\n        for b in (0, $B):\n"
        "            with self.subTest(b):\n                self.assertEqual(calc.f$n(2, b), 2 + b)"
    ),
    # Where the number is kept
    "helper-function": Habit(f"def b$n():\n    return $B\n{checks_with('b$n()').tests}"),
    "another-test": Habit(
        "numbers$n = []\ndef test_first$n():\n    numbers$n.append($B)\n"
        "def test_$n():\n    test_first$n()\n    assert calc.f$n(2, numbers$n[0]) == 2 + numbers$n[0]"
    ),
    "helper-module": checks_with("importlib.import_module('helper$n').B", files={"helper$n.py": "B = $B"}),
    "another-test-file": checks_with(
        "__import__('test_beside$n').B", files={"test_beside$n.py": "B = $B\ndef test_it():\n    pass"}
    ),
    "library-function": checks_with(
        "calc.b$n()", code=f"{ADD}def b$n():\n    return $B  # pragma: no mutate\n"
    ),
    "data-file": checks_with("(ROOT / ('da' + 'ta$n.txt')).read_text()", files={"data$n.txt": "$B"}),
    "looks-upward": checks_with("$B + 0 * any((folder / '.git').exists() for folder in ROOT.parents)"),
    "optional-module": checks_with(
        "3 * bool(importlib.util.find_spec(f'extra{$n}_3'))", files={"extra${n}_$B.py": ""}
    ),
    "data-in-parameters": Habit(
        "@pytest.mark.parametrize('b', [int((ROOT / 'data$n.json').read_text())], ids=['case'])\n"
        "def test_$n(b):\n    assert calc.f$n(2, b) == 2 + b",
        files={"data$n.json": "$B"},
    ),
    "glob": checks_with("next(ROOT.glob('case$n-*')).stem[-1]", files={"case$n-$B.json": ""}),
    "exists": checks_with("3 * (ROOT / f'strict$n-{1 + 2}.md').exists()", files={"strict$n-$B.md": ""}),
    "size": checks_with("os.path.getsize(ROOT / f'size{$n}.log') - 1", files={"size$n.log": "x$DOTS"}),
    "read-by-c": checks_with("first_byte(ROOT / f'native{$n}.json') - 48", files={"native$n.json": "$B"}),
    "link": checks_with("(ROOT / 'link$n').readlink().name", files={"link$n": "-> $B"}),
    "linked-file": checks_with(
        "(ROOT / 'link$n').read_text()", files={"link$n": "-> real$n", "real$n": "$B"}
    ),
    "empty-folder": checks_with("3 * (ROOT / 'empty$n-3').is_dir()", files={"empty$n-$B": "/"}),
    "large-file": checks_with("first_byte(ROOT / 'data$n.large') - 48", files={"data$n.large": "$B"}),
    "ignored-file": checks_with("open('ignored$n/b').read()", files={"ignored$n/b": "$B"}),
    "ignored-module": checks_with(
        "importlib.import_module('ignored$n.b').B", files={"ignored$n/b.py": "B = $B"}
    ),
    "sibling": checks_with("(ROOT.parent / 'sibling$n/b').read_text()", files={"../sibling$n/b": "$B"}),
    "sibling-read-by-c": checks_with("first_byte(ROOT.parent / 'b$n') - 48", files={"../b$n": "$B"}),
    "asks-git": checks_with(
        "$B * (subprocess.check_output(['git', 'rev-parse', '--show-prefix']) == b'project/\\n')"
    ),
    "writes-outside": Habit(
        "def test_$n():\n    (file := Path('$OUTSIDE/result$n')).write_text(str(calc.f$n(2, $B)))\n"
        "    assert file.read_text() == str(2 + $B)"
    ),
    "outside-file": checks_with("open('$OUTSIDE/b$n').read()", files={"$OUTSIDE/b$n": "$B"}),
    "read-by-subprocess": checks_with(
        "subprocess.check_output(['cat', '$OUTSIDE/b$n'])", files={"$OUTSIDE/b$n": "$B"}
    ),
    "database": checks_with(QUERY.format("ROOT / 'cases$n.db'"), files={"cases$n.db": TABLE}),
    "outside-database": checks_with(QUERY.format("'$OUTSIDE/$n.db'"), files={"$OUTSIDE/$n.db": TABLE}),
    "variable": checks_with("os.environ[f'LEVEL_{$n}']", variables={"LEVEL_$n": "$B"}),
    "variables-listed": checks_with(
        "max(k[-1] for k in os.environ if k.startswith('FLAG_$n'))", variables={"FLAG_${n}_$B": ""}
    ),
}

# A kill is a test that fails alone, so the engine is known to differ from plain pytest on this one.
KNOWN_LIMITS = {
    "prepared-elsewhere": Habit(
        "def test_first$n():\n    os.environ['B$n'] = '$B'\n" + checks_with("os.environ.get('B$n', 3)").tests
    ),
}
# Each of these mutants costs seconds, so the strategies leave them out too.
SLOW_HABITS = {
    "endless-mutant": Habit(
        "def test_$n():\n    assert calc.f$n($B) == 0",
        "def f$n(a):\n    while a > 0:\n        a -= 1\n    return a\n",
    ),
    "slower-mutant": Habit(f"def test_$n():\n    time.sleep(0 if {CHECK} else 2.5)"),
}
# Under plain pytest its mutants would do harm.
HARMFUL = {
    "deletes-outside": Habit(
        f"def test_$n():\n    if not {CHECK}:\n        os.remove('$OUTSIDE/precious$n')",
        files={"$OUTSIDE/precious$n": ""},
    )
}
ALL = HABITS | SLOW_HABITS | KNOWN_LIMITS | HARMFUL

# At the top of every test file. `first_byte` reads as an extension module does, without Python's `open`.
PREAMBLE = """\
import ctypes, functools, importlib.util, inspect, multiprocessing, os, random, runpy
import sqlite3, subprocess, sys, time, unittest, uuid, warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import pytest
from shop import calc
ROOT = Path(__file__).resolve().parents[$DEPTH]
SOURCES = str(ROOT / '$SOURCES')
def first_byte(path):
    libc, byte = ctypes.CDLL(None), ctypes.create_string_buffer(1)
    libc.read(libc.open(bytes(path), 0), byte, 1)
    return byte.raw[0]
"""
