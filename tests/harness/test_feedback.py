"""One fault is one finding, and the findings that matter come first."""

import pytest

from headcheck import api
from headcheck.course.assignment import load_assignment
from headcheck.course.view import CourseReport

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
    assert [(kind, len(names)) for kind, names in named(report)] == [("import", 7)]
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
