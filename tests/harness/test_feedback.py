"""One fault is one finding, and the findings that matter come first."""

import sys

import pytest

from headcheck import api
from headcheck.course.assignment import load_assignment
from headcheck.course.report import CourseReport
from headcheck.course.slips import find_slips

PROPERTIES = '''
import pytest
from hw import mean, spread, total, save
def test_total_refuses_text():
    """Text is refused."""
    with pytest.raises(ValueError): total([])
def test_save_writes():
    """It writes."""
    assert save(1)
@pytest.mark.parametrize("x", [1, 2])
def test_save_again(x): assert save(x)
def test_mean(): assert mean([1, 3]) == 2
def test_total_adds():
    """It adds."""
    assert total([1, 3]) == 4
def test_total_of_one(): assert total([3]) == 3
def test_spread():
    """It is the range."""
    assert spread([1, 3]) == 2
'''
FAULTY = """\
def total(xs): return sum(xs[1:])
def mean(xs): return total(xs) / len(xs)
def spread(xs): return max(xs)
def save(x): return "" + x
"""


@pytest.fixture
def course(folder):
    toml = 'module = "hw"\nreference = "hw.py"\nproperties = "tests"\n[feedback]\nfirst = ["test_spread"]'
    return folder({"assignment.toml": toml, "hw.py": FAULTY, "tests/test_hw.py": PROPERTIES})


def named(report):
    names = [found["name"] for found in report["properties"]]
    return [(found["kind"], [names[place] for place in found["properties"]]) for found in report["findings"]]


def test_failures_are_grouped_by_cause_with_pitfalls_first_and_argument_checks_last(check, course):
    report = check({"hw.py": FAULTY}, load_assignment(course))["verify"]
    assert named(report) == [
        ("wrong", ["test_spread"]),
        ("wrong", ["test_total_adds", "test_total_of_one", "test_mean"]),
        ("raised", ["test_save_writes", "test_save_again[1]", "test_save_again[2]"]),
        ("refusal", ["test_total_refuses_text"]),
    ]
    text = str(CourseReport(report))
    assert "Raised at hw.py:4\n  TypeError" in text and text.count("TypeError") == 1
    assert "It adds." in text and "It writes." not in text


def test_the_line_follows_an_edit_above_it_with_the_cache_on(course, folder):
    work = folder({"hw.py": FAULTY})
    for added in (0, 2):
        (work / "hw.py").write_text("\n" * added + FAULTY)
        assert api.verify(work, assignment=course).findings[2]["line"] == f"hw.py:{4 + added}"


def test_a_name_that_the_properties_cannot_import_is_one_finding(course, folder):
    report = api.verify(folder({"hw.py": FAULTY.replace("def save", "def store")}), assignment=course)
    assert [(kind, len(names)) for kind, names in named(report)] == [("import", 8)]
    assert "cannot import name 'save'" in str(CourseReport(report)) and "Broken" not in str(
        CourseReport(report)
    )


@pytest.mark.full
def test_an_epsilon_under_the_norm_is_one_finding_about_tiny_embeddings(check):
    heads = load_assignment()
    faulty = heads.reference + "\n_unit = lambda e: e / (np.linalg.norm(e, axis=1, keepdims=True) + 1e-12)\n"
    report = check({"heads.py": faulty}, heads)["verify"]
    sentences = {found["sentence"] for found in report["properties"] if found["status"] == "failed"}
    assert len(report["findings"]) == len(sentences) == 1 and "tiny" in sentences.pop()


def implemented(check, course, source, **options):
    return check({"hw.py": source}, load_assignment(course), **options)


RIGHT = """\
def total(xs):
    if not xs: raise ValueError
    return sum(xs)
def mean(xs): return total(xs) / len(xs)
def spread(xs): return max(xs) - min(xs)
def save(x): return True
"""


def test_a_broken_callee_comes_before_a_pitfall_of_its_caller(check, course):
    settings = course / "assignment.toml"
    settings.write_text(settings.read_text().replace("test_spread", "test_mean"))
    report = implemented(check, course, RIGHT.replace("sum(xs)", "sum(xs) + 1"))["verify"]
    assert named(report) == [("wrong", ["test_total_adds", "test_total_of_one", "test_mean"])]


def test_a_rounding_error_is_called_one(check, course):
    texts = [
        str(CourseReport(implemented(check, course, RIGHT.replace("len(xs)", f"len(xs) + {e}"))))
        for e in (1e-7, 0.5)
    ]
    assert ["rounding error" in " ".join(text.split()) for text in texts] == [True, False]


def test_an_endless_function_costs_only_the_properties_that_reach_it(check, course):
    endless = RIGHT.replace("return True", "\n    while True: pass")
    report = implemented(check, course, endless, timeout=0.5)
    assert (report["verify"]["held"], report["verify"]["counted"], report["obstacles"]) == (5, 8, [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("def save(x): import not_installed", "No module named 'not_installed'"),
        ("def save[T](x: T = 1, *, t=t''): return True", "syntax of a newer Python"),
        ("def save(x) return True", "SyntaxError"),
    ],
)
def test_what_cannot_be_imported_is_left_for_the_instructor_out_of_the_same_total(check, course, line, cause):
    if "newer" in cause and sys.version_info >= (3, 14):
        pytest.skip("this is the newer Python")
    report = implemented(check, course, RIGHT + line)
    (obstacle,) = report["obstacles"]
    assert obstacle["blocks_grade"] and cause in obstacle["cause"] and report["verify"]["counted"] == 8
    assert ("newer" in obstacle["cause"]) is ("newer" in cause)


def test_check_shows_points_and_three_findings_and_can_check_one_function(course, folder):
    work = folder({"hw.py": FAULTY})
    brief, whole = (str(api.check(work, assignment=course, all_findings=every)) for every in (False, True))
    assert "0 of 100 points" in brief and "1 more finding" in brief and "Text is refused" not in brief
    assert "Text is refused" in whole and "more finding" not in whole
    one = api.check(work, assignment=course, only="spread")
    assert ([found["name"] for found in one.verify["properties"]], one.points) == (["test_spread"], None)
    with pytest.raises(api.UsageError, match="choose from mean, save, spread, total"):
        api.check(work, assignment=course, only="sprad")


@pytest.mark.parametrize(
    ("hints", "told"),
    [("none", None), ("function", ["function", "id"]), ("symptom", ["function", "id", "symptom"])],
)
def test_a_known_fault_is_named_within_the_hint_level(check, intervals, hints, told):
    source = intervals.reference.replace("point < end", "point < end + 1")
    (finding,) = check({"intervals.py": source}, hints=hints)["verify"]["findings"]
    fault = finding["known_fault"]
    assert (fault and sorted(fault)) == told and (fault is None or fault["id"] == "closed")


def test_a_fault_that_is_no_mutants_is_not_named(check, intervals):
    source = intervals.reference.replace("start >= end", "False").replace("start <= point", "start < point")
    assert [each["known_fault"] for each in check({"intervals.py": source})["verify"]["findings"]] == [
        None
    ] * 2


def test_untouched_stubs_need_no_run(check, intervals, tmp_path):
    api.start(tmp_path / "fresh", assignment=intervals.path)
    with (tmp_path / "fresh" / "intervals.py").open("a") as file:
        file.write("# my name\n")
    report = check(tmp_path / "fresh", executor=None)
    assert (report["passed"], report["points"]["earned"], report["verify"]["untouched"]) == (False, 0, True)


SLIPS = """\
def test_a(): assert f()
def test_a(): return f() == 1
def test_b(): assert (f() == 1, "why")
def test_c():
    f() == 1
    np.allclose(f(), 1)
    with pytest.raises(TypeError):
        f() < 1
    def test_d(): assert f()
class TestE:
    def __init__(self): pass
    def test_e(self): assert f()
def merges_well(): assert f()
def helper(): assert f()
class Base:
    def test_f(self): helper()
class TestHeir(Base): pass
"""


def test_tests_that_never_run_or_cannot_fail_are_named_by_line():
    slips = find_slips({"test_it.py": SLIPS.encode()})
    assert [int(slip.split(":")[1]) for slip in slips] == [1, 2, 3, 5, 6, 9, 11, 13]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="earlier versions stop at the first wrong subtest")
def test_a_wrong_subtest_costs_only_its_row(grade):
    report = grade(
        """
        import unittest
        class Rows(unittest.TestCase):
            def test_covers(self):
                for point, held in ((0, False), (1, False)):
                    with self.subTest(point):
                        self.assertEqual(intervals.covers([(0, 1)], point), held)
        def test_length(subtests):
            for length in (3, 9):
                with subtests.test():
                    assert intervals.length([(0, 2), (1, 3)]) == length
        """
    )
    assert (report.killed, [*report.dropped]) == (
        {"closed", "twice"},
        ["test_covers, row 1", "test_length, row 2"],
    )


def test_a_dropped_test_is_told_which_survivor_it_notices(grade):
    report = grade(
        "def test_a():\n    assert not intervals.covers([(0, 1)], 1)\n    assert intervals.merge([]) == 1"
    )
    assert {m["id"]: m["noticed_by"] for m in report["mutants"] if "noticed_by" in m} == {
        "closed": ["test_it.py::test_a"]
    }


def test_the_courses_own_tests_earn_nothing_when_they_are_handed_back(grade, example, tmp_path):
    api.kit(tmp_path / "kit", assignment=example)
    given = (tmp_path / "kit" / "properties" / "test_model.py").read_text()
    assert (
        grade({"test_mine.py": given.replace("def test_", "def test_my_")})["problem_kind"] == "handed-back"
    )
    mine = "from test_model import *\ndef test_a(): test_merge()\n"
    mine += "def test_b(): assert not intervals.covers([(0, 1)], 1)"
    assert grade({"test_model.py": (example / "test_model.py").read_text(), "test_mine.py": mine}).killed == {
        "closed"
    }

    first = "import intervals\ndef test_a(): assert not intervals.covers([(0, 1)], 1)\n"
    (example / "example_test.py.txt").write_text(first)
    mine = "def test_b(): assert intervals.length([(0, 2), (1, 3)]) == 3"
    assert grade({"test_it.py": first + mine}, assignment=load_assignment(example)).killed == {"twice"}


def test_an_assignment_must_give_its_own_work_full_marks_and_says_what_a_ban_leaves_open(course):
    (course / "hw.py").write_text(f"import json\n{RIGHT}")
    with (course / "assignment.toml").open("a") as file:
        file.write('\n[imports]\nallowed = []\nbanned = ["sorted"]')
    report = api.assignment(course)
    assert [check["check"] for check in report.checks if check["faults"]] == [
        "your own work, handed in, earns full marks"
    ]
    assert "hw.py:1 imports json" in str(report) and "leaves list.sort open" in str(report)


def test_helpers_are_found_up_to_the_root_of_the_work(check, course):
    files = {"tests/hw.py": "from lib.all import *", "lib/__init__.py": "", "lib/all.py": RIGHT}
    assert check(files, load_assignment(course))["passed"]
