"""`--write-tests` from end to end. Plain pytest, on an edited copy, is the judge of each written test."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headcheck import api, sandbox

DATA = Path(__file__).parent / "data"
# The project's pytest, where neither headcheck, Hypothesis nor the names given can be imported.
PYTEST = """
import sys, pytest
sys.modules.update(dict.fromkeys(["headcheck", "hypothesis", *{banned}]))
sys.exit(pytest.main(["-q", "--tb=no", "-rf", "-pno:cacheprovider", "tests/written"]))
"""


def failing(root, banned=("torch", "numpy")):
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-c", PYTEST.format(banned=banned)]
    done = subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return set(re.findall(r"^FAILED \S+::(\w+)", done.stdout, re.MULTILINE))


def mutated(source, entry):
    lines = source.split("\n")
    start, end = (
        sum(len(line) + 1 for line in lines[: place["line"] - 1]) + place["column"] - 1
        for place in (entry["location"]["start"], entry["location"]["end"])
    )
    return source[:start] + entry["replacement"] + source[end:]


class Run:
    """The gate on a copy of a sample project, with the survivors by the text of their changed line."""

    def __init__(self, sample, folder, files=(), **options):
        self.root = shutil.copytree(DATA / sample, folder / "project")
        for name, text in dict(files).items():
            (self.root / name).parent.mkdir(exist_ok=True)
            (self.root / name).write_text(text)
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            self.report = api.gate(write_tests="tests/written", no_cache=True, jobs=2, **options)
        self.survivors = {
            entry["diff"].rpartition("\n+")[2].strip(): entry
            for entry in self.report["mutants"]
            if "written" in entry
        }

    def test_of(self, line):
        """The source of a survivor's test."""
        file, name = self.survivors[line]["written"]["test"].split("::")
        return (self.root / file).read_text().partition(f"def {name}(")[2].partition("\n\n\n")[0]

    def check_with_plain_pytest(self, lines, banned=("torch", "numpy")):
        assert failing(self.root, banned) == set()
        for entry in map(self.survivors.get, lines):
            file = self.root / entry["file"]
            source = file.read_text()
            file.write_text(mutated(source, entry))
            try:
                assert entry["written"]["test"].partition("::")[2] in failing(self.root, banned), entry[
                    "diff"
                ]
            finally:
                file.write_text(source)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    # The first makes any import of torch fail, as where it is not installed.
    files = {"conftest.py": "import sys\nsys.modules['torch'] = None\n"}
    files["tests/written/test_shop_survivors.py"] = "# mine\n"
    return Run("unasserted", tmp_path_factory.mktemp("shop"), files, operators="mutmut")


def test_written_tests_hold_under_plain_pytest(shop):
    shop.check_with_plain_pytest(["RATE = 1.25", "if weight > 2001:", "path.write_text(str(+count))"])


@pytest.mark.parametrize(
    ("line", "statement"),
    [
        ("return total / RATE", "result = tax(8)"),
        ("if weight >= 2000:", "postage(2000)"),
        ("if weight > 2001:", '(ValueError, match="too heavy to post"):\n        postage(2001)'),
        ("self._items.append(None)", 'basket.add("rye")'),
        ("yield from self._items[2:]", 'assert result == ["jam"]'),
    ],
)
def test_a_test_repeats_a_recorded_call_or_finds_the_boundary(shop, line, statement):
    assert statement in shop.test_of(line)


def test_one_test_serves_several_survivors(shop):
    assert shop.test_of("RATE = 1.25") == shop.test_of("return total / RATE")


def test_a_survivor_without_a_test_is_told_why(shop):
    reasons = {line: entry["written"]["reason"] for line, entry in shop.survivors.items()}
    assert {line: reason for line, reason in reasons.items() if reason} == {
        "return +time.time()": "no-small-test",
        "return +number": "no-call",
    }
    assert "No test written: the tests make no call to it" in str(shop.report)


def test_nothing_is_overwritten_and_the_gate_still_fails(shop):
    folder = shop.root / "tests/written"
    assert (folder / "test_shop_survivors.py").read_text() == "# mine\n"
    assert sorted(os.listdir(folder)) == ["test_shop_survivors.py", "test_shop_survivors_2.py"]  # noqa: PTH208
    assert not shop.report


def test_a_default_that_the_tests_always_override_gets_a_test(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -k test_fees.py\n")  # selects no new test
    (tmp_path / "fees.py").write_text("def fee(total, rate=3):\n    return total * rate\n")
    (tmp_path / "test_fees.py").write_text("import fees\ndef test_fee():\n    assert fees.fee(2, 5) == 10\n")
    monkeypatch.chdir(tmp_path)
    report = api.gate(source="fees.py", write_tests="written", no_cache=True)
    (survivor,) = [entry for entry in report["mutants"] if entry["status"] == "survived"]
    assert "rate=4" in survivor["diff"] and survivor["written"]["style"] == "pin"
    assert re.search(r"fee\(\d\)", (tmp_path / "written/test_fees_survivors.py").read_text())


TALLY = """
import warnings

class Tally:
    def __init__(self):
        self._total = 0

    def add(self, count):
        self._total += count

    @property
    def amount(self):
        warnings.warn("use total", DeprecationWarning)
        return self._total

    @property
    def mean(self):
        raise NotImplementedError

    @property
    def total(self):
        return self._total

    @property
    def twice(self):
        return 2 * self._total
"""


def test_private_state_is_checked_through_a_property_that_is_not_deprecated(tmp_path):
    test = "import shop\ndef test():\n    shop.Tally().add(3)\n"
    run = Run("unasserted", tmp_path, {"shop.py": TALLY, "tests/test_shop.py": test}, operators="mutmut")
    assert "\n    assert tally.total == " in run.test_of("self._total -= count")
    run.check_with_plain_pytest(["self._total -= count", "return 2 / self._total"])


REGIONS = """
import pytest

@pytest.fixture(autouse=True, params=["moon", "north", "south"])
def region(request, monkeypatch):
    if request.param == "moon":
        pytest.skip("not here")
    monkeypatch.setenv("REGION", request.param)
"""


def test_a_written_test_holds_in_each_case_of_an_autouse_fixture(tmp_path):
    source = "import os\n\ndef twice(n):\n    return n + n\n"
    source += "\ndef fee(n):\n    return n + (os.environ['REGION'] < 'o')\n"
    test = "import shop\ndef test():\n    shop.twice(2)\n    shop.fee(2)\n"
    files = {"shop.py": source, "tests/test_shop.py": test, "tests/conftest.py": REGIONS}
    run = Run("unasserted", tmp_path, files, operators="mutmut")
    assert run.survivors["return n - (os.environ['REGION'] < 'o')"]["written"]["reason"] == "not-proven"
    run.check_with_plain_pytest(["return n - n"])


DETAILS = """
import numpy as np
from windows import first


def survival(rate, time):
    return np.exp(-rate * time)


def head(values, size):
    return first(values, size, strict=True)


class Model:
    def __init__(self, layer, fast: bool | None = None):
        self.width = -1
        self.fast = len(str(layer)) > 5 if fast is None else fast
        self.layer = layer

    def __repr__(self):
        return "Model of " + repr(self.layer)
"""
WINDOWS = """
def first(values, size, strict):
    if strict and size > len(values):
        raise ValueError("the window is too long")
    return values[:size]


class Layer:
    def __repr__(self):
        return "Layer(with a long text of its own)"
"""
DETAILS_TESTS = """
import numpy as np
import lib, windows

def test_unchecked():
    lib.survival(np.array([2.0, 2.0, 2.0, 2.0]), np.array([700.0, 900.0, 800.0, 600.0]))
    lib.head([1, 2, 3], 2), repr(lib.Model(windows.Layer()))
"""


def test_no_test_pins_a_detail_or_a_computation_that_vanishes(tmp_path):
    (sample := tmp_path / "sample").mkdir()
    files = {"lib.py": DETAILS, "windows.py": WINDOWS, "tests/test_lib.py": DETAILS_TESTS}
    run = Run(sample, tmp_path, files, source=["lib.py"], operators="mutmut", no_explain=True)
    details = ["self.width = -2", "self.fast = None", "return first(values, size, strict=False)"]
    assert [run.survivors[line]["written"]["test"] for line in details] == [None] * 3
    assert '"Model of " + repr(layer)' in run.test_of('return "MODEL OF " + repr(self.layer)')
    pinned = re.search(r"expected = (.*)", run.test_of("return np.exp(-rate / time)"))
    assert len(expected := ast.literal_eval(pinned[1])) >= 3 and 0.001 < min(expected) < max(expected) < 1


def test_the_search_is_contained_and_writes_no_test_with_a_side_effect(tmp_path):
    """Only a new input takes any branch. libc's calls are ones that no hook of Python's sees."""
    outside = tmp_path / "outside"
    source = f"""
import ctypes, pathlib

def ship(count):
    if count == 7:
        ctypes.CDLL(None).mkdir({bytes(outside)!r}, 448)
        return -count
    if count == 9:
        pathlib.Path("stock.txt").write_text("")
        return ~count
    if count == 3:
        ctypes.CDLL(None).creat(b"stock.txt", 384)
        return count + 1
"""
    files = {"shop.py": source, "tests/test_shop.py": "import shop\ndef test(): shop.ship(1)\n"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        (tmp_path / "shop.py").write_text(source)
        listed = api.list_mutants(source="shop.py", no_cache=True)["mutants"]
    chosen = [
        entry["id"]
        for entry in listed
        if entry["diff"].endswith(("return +count", "return count", "count + 2"))
    ]
    run = Run("unasserted", tmp_path, files, only=chosen)
    assert "ship(7)" in run.test_of("return +count")
    assert not outside.exists()
    assert run.survivors["return count"]["written"]["test"] is None
    assert run.survivors["return count + 2"]["written"]["test"] is None


def test_missing_containment_needs_the_flag(calc, monkeypatch):
    missing = [sandbox.Protection(name, False, "needs Linux") for name in sandbox.PROTECTIONS]
    monkeypatch.setattr(sandbox, "available", lambda: missing)
    calc.edit("test_add.py", " == 5", "")
    assert calc.command("--write-tests", "new") == 2
    assert "--allow-uncontained" in calc.err and not (calc.root / "new").exists()
    report = calc.report("--write-tests", "new", "--allow-uncontained", "--operators", "mutmut")
    assert "without these protections" in calc.err
    written = [entry["written"]["test"] for entry in report["mutants"] if "written" in entry]
    assert written == ["new/test_calc_survivors.py::test_add_returns_5"]


def test_students_get_no_tests(project):
    project.write({"test_mine.py": "def test(): pass\n"})
    assert project.command("test_mine.py", "--write-tests", "new") == 2
    assert "no tests for an assignment" in project.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--write-tests", "calc.py"], "needs a folder"),
        (["--write-tests", "calc.py/new"], "cannot be written"),
        (["--allow-uncontained"], "needs --write-tests"),
        (["--write-tests", "new", "--list"], "cannot be used with"),
    ],
)
def test_slips_are_refused_before_any_run(calc, arguments, message):
    assert calc.command(*arguments) == 2
    assert message in calc.err


@pytest.mark.full
@pytest.mark.parametrize("conftest", ["", REGIONS], ids=["one case", "several cases"])
def test_no_test_pins_the_order_of_a_set(tmp_path, conftest):
    source = "def names(words):\n    return list(set(words))[1:]\n\n\ndef twice(n):\n    return n + n\n"
    test = "import shop\ndef test():\n    shop.names(['a', 'b', 'c', 'd', 'e'])\n    shop.twice(2)\n"
    files = {"shop.py": source, "tests/test_shop.py": test, "tests/conftest.py": conftest}
    run = Run("unasserted", tmp_path, files, operators="mutmut")
    assert run.survivors["return list(set(words))[2:]"]["written"]["reason"] == "not-proven"
    assert "twice(2)" in run.test_of("return n - n")


# The survivors of the sample, by a part of their changed line, and what the test of each must hold.
TRAINED = {
    "decay * s - (1": ["torch.nn.Parameter(", "weight.data += 0.5", "average.shadow[0], expected"],
    "0 <= decay <= 2": ['pytest.raises(ValueError, match="decay must be a fraction")'],
    'get("speed", 0) / 3': ["weight.grad = ", "assert_close(weight, expected"],
    "lr * 2**self.last_epoch": ["halving.step()"],
    "x + self.dropout": ["head.eval()", "set_weights(head)"],
    "x / mask[..., None]": ["mask=mask"],
    "device=None": ['device.type == "meta"'],
    "3 * self(x)": ["head.doubled(x)"],
}
UNPINNABLE = ("self._updates += 2", "x - torch.rand_like(x)")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(DATA / "training")
        listed = api.list_mutants(no_cache=True)["mutants"]
    lines = {entry["id"]: entry["diff"].rpartition("\n+")[2].strip() for entry in listed}
    chosen = {part: id for id, line in lines.items() for part in (*TRAINED, *UNPINNABLE) if part in line}
    run = Run("training", tmp_path_factory.mktemp("training"), only=list(chosen.values()), no_explain=True)
    run.lines = {part: lines[id] for part, id in chosen.items()}
    return run


@pytest.mark.parametrize("change", TRAINED)
def test_weights_optimizers_schedulers_and_modules_get_tests(training, change):
    test = training.test_of(training.lines[change])
    assert [part for part in TRAINED[change] if part not in test] == [], test
    assert test.count("\n") < 20


def test_nothing_private_random_or_out_of_range_is_pinned(training):
    assert [training.survivors[training.lines[part]]["written"]["test"] for part in UNPINNABLE] == [
        None,
        None,
    ]
    source = re.sub("#.*", "", (training.root / "tests/written/test_parts_survivors.py").read_text())
    assert not re.search(r"seed|rand|\._|nan|inf", source.replace("the random initial", ""))


@pytest.mark.full
def test_written_tests_of_training_hold_under_plain_pytest(training):
    training.check_with_plain_pytest([training.lines[part] for part in TRAINED], banned=())


@pytest.fixture(scope="module")
def pooling(tmp_path_factory):
    return Run(
        Path(__file__).parents[2] / "examples" / "pooling",
        tmp_path_factory.mktemp("pooling"),
        operators="tensor",
    )


UNMASKED, UNSHIFTED = "return hidden.mean(dim=1)", "raised = torch.exp(scores)"
DETACHED = "raised = torch.exp(scores - scores.max()).detach()"


def test_a_lost_gradient_and_rounding_are_explained_as_such(pooling):
    detached, unshifted = pooling.survivors[DETACHED], pooling.survivors[UNSHIFTED]
    assert detached["kind"] == "unnoticed" and "the gradient differs" in detached["evidence"]
    assert unshifted["kind"] == "indistinct" and "beyond rounding" in unshifted["evidence"]


def test_tensor_code_gets_small_tests_and_an_invariance_where_there_is_one(pooling):
    assert [line for line, entry in pooling.survivors.items() if not entry["written"]["test"]] == []
    assert max(pooling.test_of(line).count("\n") for line in pooling.survivors) < 20
    assert "[mask == 0] = " in pooling.test_of(UNMASKED)
    assert "isfinite" in pooling.test_of(UNSHIFTED)
    assert "scores.grad" in pooling.test_of(DETACHED)


@pytest.mark.full
def test_written_tensor_tests_hold_under_plain_pytest(pooling):
    pooling.check_with_plain_pytest(pooling.survivors, banned=())


AXES = """
import numpy as np


def running(x):
    return np.einsum("st,btd->bsd", np.tril(np.ones((x.shape[1], x.shape[1]))), x)
"""
AXES_TESTS = """
import numpy as np
from axes import running


def test_shapes():
    x = np.arange(12.0).reshape(2, 2, 3) ** 2
    assert running(x).shape == x.shape
"""


@pytest.mark.full
def test_the_invariances_of_the_audit_are_written_as_tests_that_need_no_headcheck(tmp_path):
    (sample := tmp_path / "sample").mkdir()
    run = Run(sample, tmp_path, {"axes.py": AXES, "tests/test_axes.py": AXES_TESTS}, source=["axes.py"])
    written = {entry["written"]["test"] or "" for entry in run.survivors.values()}
    for name in ("running_treats_rows_separately", "running_is_causal"):
        assert any(name in test for test in written), written
    run.check_with_plain_pytest(
        [line for line, one in run.survivors.items() if one["written"]["test"]], ["torch"]
    )
