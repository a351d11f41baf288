"""A test is known by its place, whatever pytest's id of it holds."""

import pytest

from headcheck.course.assignment import load_assignment

CLOSED = "assert not intervals.covers([(0, 1)], 1)"
WORDING = """
def wording():
    try: intervals.merge([(1, 1)])
    except ValueError as error: return str(error)
"""


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ("'plain'", "test_a[plain]"),
        ("__file__", "test_a[test_it.py]"),
        ("str(__import__('time').time_ns())", "test_a[#1]"),
        ("str(__import__('uuid').uuid4())", "test_a[#1]"),
    ],
)
def test_an_unstable_id_costs_nothing_and_is_not_reported(grade, value, name):
    report = grade(f"""
        @pytest.mark.parametrize("value", [{value}])
        def test_a(value): {CLOSED}
        @pytest.mark.parametrize("value", [{value}])
        def test_wrong(value): assert intervals.length([]) == 1
    """)
    assert [dropped.partition("[")[0] for dropped in report.dropped] == ["test_wrong"]
    assert report.mutant("closed")["killed_by"] == f"test_it.py::{name}"


def test_a_failing_test_with_a_new_name_in_every_run_takes_its_file_with_it(grade):
    renamed = "import time\nglobals()[f'test_{time.time_ns()}'] = lambda: 1 / 0\n"
    report = grade({"test_renamed.py": renamed, "test_it.py": f"import intervals\ndef test_a(): {CLOSED}"})
    assert "test_renamed.py" in report.dropped and report.killed == {"closed"}


@pytest.mark.parametrize(
    "test",
    [
        "@pytest.mark.parametrize('said', [wording()])\ndef test_a(said): assert 'is empty' in said",
        "@pytest.mark.parametrize('word', wording().split())\ndef test_a(word): assert word != 'end'",
        "globals()['test_' + wording()] = lambda: 1 / ('is empty' in wording())\ndef test_b(): assert os",
    ],
    ids=["in a case", "in a further case", "in a function's name"],
)
def test_a_result_in_an_id_is_judged_on_a_held_out_decoy_and_never_quoted(grade, example, tmp_path, test):
    (example / "decoys").rename(tmp_path / "secret")
    (example / "decoys").mkdir()
    (tmp_path / "staff.toml").write_text('extends = "course"\n[held_out]\ndecoys = "secret"\n')
    report = grade(WORDING + test, assignment=load_assignment(tmp_path / "staff.toml"))
    assert report["score"] == 0 and not any(test["valid"] for test in report["tests"])
    assert "every start" not in str(report) and "[end]" not in str(report)
