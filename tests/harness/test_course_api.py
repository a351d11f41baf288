"""The questions of an assignment through `headcheck.api`, and their reports in every format."""

from xml.etree import ElementTree

import pytest

from headcheck import api

WEAK = "def test_weak(): assert intervals.length([(0, 2), (1, 3)]) == 3\n"


def test_each_question_returns_its_report_and_prints_nothing(example, tmp_path, capsys):
    work = tmp_path / "work"
    assert [file["written"] for file in api.start(work, assignment=example).files] == [True] * 3
    assert api.diff(work, assignment=example).diff is None
    report = api.verify(work, assignment=str(example))
    assert (bool(report), report.score, report["format"]) == (False, 0, "headcheck.verify")
    assert api.mutate(assignment=example).score == 1
    assert api.check(assignment=example)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "keywords", [{"seed": -1}, {"profile": "huge"}, {"timeout": 0}, {"hints": "all"}, {"jobs": 0}]
)
def test_a_value_that_the_flag_would_refuse_is_refused(example, keywords):
    with pytest.raises(api.UsageError, match=next(iter(keywords))):
        api.mutate(assignment=example, **keywords)


def test_curated_runs_write_junit_and_html(cli, example, folder, tmp_path):
    work = folder(WEAK)
    (work / "intervals.py").write_text("def length(found): raise ValueError('<b>bold</b>')")
    junit, page = tmp_path / "report.xml", tmp_path / "report.html"
    assert cli("check", work, "--assignment", example, "--junit", junit, "--html", page)[0] == 1
    suites = {suite.get("name"): suite for suite in ElementTree.parse(junit).getroot()}
    assert [case.get("name") for case in suites["mutants"] if not len(case)] == ["twice"]
    assert suites["properties"].get("failures") == suites["properties"].get("tests") != "0"
    assert "&lt;b&gt;bold" in page.read_text()
