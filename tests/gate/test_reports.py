"""Each format says what the JSON report says, and keeps the project's text as text."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

from headcheck.gate.finding.candidates import Candidate
from headcheck.gate.finding.plan import Planned
from headcheck.gate.judging import gate
from headcheck.gate.reporting.rendering import GateReport
from headcheck.support.schema import schema

NASTY = "<script>alert(1)</script> ``` [x](http://example.invalid) 100% \x1b[2J ]]> é"
FILE = "a,b: <i>.py"
SOURCE = f"def f(a):\n    return a + 1  # {NASTY}\n"
KILLER = f"test_a.py::test[{NASTY}\n::error::forged]"


@pytest.fixture
def report():
    def entry(number, status, **fields):
        change = Candidate(f"a.f:0000000{number}", "f", "mutmut.operator", ("mutmut",), 23, 24, "-")
        return Planned(change, "a", FILE, SOURCE).entry() | {"status": status} | fields

    mutants = [
        entry(1, "killed", killed_by=KILLER),
        entry(2, "killed", killed_by="test_b.py", crash=True),
        entry(3, "timeout", killed_by=KILLER),
        entry(4, "survived", reached_by=[KILLER], kind="unnoticed", evidence=NASTY),
        entry(5, "uncovered", accepted=True),
        entry(6, "equivalent", reason=NASTY),
    ]
    return gate.judge(
        {
            "format": "headcheck.generated",
            "version": 1,
            "gate": {"fail_under": None, "baseline": True},
            "scope": {"generated": 6, "since": None, "shard": None, "only": False, "digest": ""},
            "reused": 0,
            "stale": [],
            "mutants": mutants,
            "tests": [
                {"id": KILLER, "valid": True, "reason": None},
                {"id": "t", "valid": False, "reason": NASTY},
            ],
            "sources": {FILE: SOURCE},
        }
    )


def test_json_and_text(report):
    jsonschema.validate(report, schema("generated"))
    shown = str(GateReport(report))
    assert "1 killed by an assertion, 1 killed by a crash, 1 timed out, 1 survived" in shown
    assert shown.endswith("Failed: 1 new survivor. 3 of 5 mutants killed (60%), 1 by an assertion (20%)\n")
    assert "\x1b" not in shown and "\n::" not in shown


def test_junit(report):
    root = ElementTree.fromstring(GateReport(report).render("junit").encode())
    assert [root.get(name) for name in ("tests", "failures", "skipped")] == ["8", "2", "3"]
    failed = [case.get("name") for case in root.iter("testcase") if case.find("failure") is not None]
    assert failed == ["a.f:00000004", "mutation score"]


def test_stryker_fits_the_published_schema(report):
    document = json.loads(GateReport(report).render("stryker"))
    published = Path(__file__).parent / "data" / "mutation-testing-report-schema.json"
    jsonschema.validate(document, json.loads(published.read_text()))
    mutants = document["files"][FILE]["mutants"]
    assert [m["status"] for m in mutants] == [
        "Killed",
        "Killed",
        "Timeout",
        "Survived",
        "NoCoverage",
        "Ignored",
    ]
    start, end = mutants[0]["location"]["start"], mutants[0]["location"]["end"]
    assert SOURCE.split("\n")[start["line"] - 1][start["column"] - 1 : end["column"] - 1] == "+"
    defined = {test["id"] for file in document["testFiles"].values() for test in file["tests"]}
    assert {test for m in mutants for test in m.get("killedBy", []) + m.get("coveredBy", [])} <= defined


def test_github_annotations(report):
    report["scope"]["folder"] = "sub/"
    survivor, left_out = GateReport(report).render("github").splitlines()
    assert survivor.startswith(
        "::error file=sub/a%2Cb%3A <i>.py,line=2,endLine=2,title=Mutant survived%3A a.f"
    )
    assert "100%25" in survivor and left_out.startswith("::warning title=Test left out::")


def test_github_summary(report):
    shown = MarkdownIt().enable("table").render(GateReport(report).render("markdown"))
    assert "1 killed by a crash" in shown and '<code class="language-diff">' in shown
    assert not any(tag in shown for tag in ("<script", "<a ", "<i>"))


def test_the_page_is_self_contained(report):
    tags, words = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            words.append(data)

    Reader().feed(GateReport(report).render("html"))
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in tags}
    assert all(attributes["href"].startswith("#") for tag, attributes in tags if tag == "a")
    assert {entry["id"] for entry in report["mutants"]} <= {attributes.get("id") for _, attributes in tags}
    assert "return a + 1  # <script>alert(1)</script>" in "".join(words)


def test_a_kill_by_a_test_that_another_shard_found_flaky_does_not_count(report):
    first = report | {"scope": report["scope"] | {"shard": [1, 2]}}
    flaky = [{"id": KILLER, "valid": False, "reason": "flaky"}]
    second = report | {"scope": report["scope"] | {"shard": [2, 2]}, "mutants": [], "tests": flaky}
    merged = gate.judge(gate.merge([(Path("1"), first), (Path("2"), second)]))
    assert "2 mutants without a verdict" in merged["problems"]


@pytest.fixture
def crowded(report):
    """Twelve doubtful survivors and twelve uncovered ones, then a proven one in each of two functions."""

    def survivor(line, function, **fields):
        place = {"line": line, "column": 1}
        own = {
            "id": f"a.{function}:{line:08}",
            "function": function,
            "location": {"start": place, "end": place},
        }
        return report["mutants"][3] | own | fields

    mutants = [survivor(line, "doubtful", kind="indistinct") for line in range(1, 13)]
    mutants += [survivor(line, "unused", kind=None, status="uncovered") for line in range(13, 25)]
    return GateReport(
        report | {"mutants": [*mutants, survivor(30, "g"), survivor(30, "g"), survivor(40, "h")]}
    )


def test_proven_differences_come_first_grouped_by_function(crowded):
    headings = [line.partition(" in ")[0] for line in str(crowded).splitlines() if f" in {FILE}: " in line]
    assert headings == ["g", "h", "unused", "doubtful"]


def test_a_written_test_proves_a_difference(crowded):
    crowded.mutants[0]["written"] = {"test": "test_a.py::test", "style": "pin", "reason": None}
    first = str(crowded).partition("\n\n")[0]
    assert first.startswith(f"doubtful in {FILE}: a proven difference")
    assert "but another input does" in first and "No input told" not in first


def test_ten_annotations_go_to_what_matters_most(crowded):
    errors = [line for line in crowded.render("github").splitlines() if line.startswith("::error")]
    assert [int(line.split(",line=")[1].split(",")[0]) for line in errors] == [30, 40, 13, *range(1, 8)]
    assert "endLine=24" in errors[2]


def test_cut_gradients_and_masks_come_before_initial_values(report):
    def survivor(function, operator, kind, diff="-x = 1\n+x = 2"):
        return report["mutants"][3] | {"function": function, "operator": operator, "kind": kind, "diff": diff}

    report["mutants"] = [
        survivor("A.__init__", "mutmut.number", "unnoticed"),
        survivor("B.reset_parameters", "structural.call", "unnoticed", "-nn.init.zeros_(w)\n+pass"),
        survivor("unseen", "mutmut.number", "indistinct"),
        survivor("C.__init__", "mutmut.number", "unnoticed", "-if n < 1:\n+if n < 2:"),
        survivor("masked", "tensor.mask-dropped", "indistinct"),
        survivor("cut", "tensor.detach-added", "unnoticed"),
    ]
    order = ["cut", "C.__init__", "masked", "A.__init__", "B.reset_parameters", "unseen"]
    for format in ("text", "html"):
        assert re.findall(r"([\w.]+) in a,b", GateReport(report).render(format)) == order


def test_a_block_that_no_test_runs_is_one_entry_and_each_mutant_still_counts(calc):
    branches = "    if a < 0:\n        a = -a\n        return a + 1\n"
    branches += "    b += 0\n    if b < 0:\n        return -b * 2\n"
    calc.edit("calc.py", "    return a + b\n", f"{branches}    return a + b\n")
    report = calc.report("--no-explain", "--markdown", "../report.md")
    blocks = [line for line in calc.out.splitlines() if line.startswith("UNCOVERED")]
    assert blocks == [
        "UNCOVERED  calc.add  calc.py:3-4  4 mutants",
        "UNCOVERED  calc.add  calc.py:7  3 mutants",
    ]
    assert "        a = -a\n" in calc.out and [m["status"] for m in report["mutants"]].count("uncovered") == 7
    assert (calc.root.parent / "report.md").read_text().count("UNCOVERED") == 2


def test_the_page_opens_on_the_new_survivors_alone(report):
    top = GateReport(report).render("html").partition("<body>")[2].partition("<table>")[0]
    assert re.findall(r"a\.f:0+(\d)", top) == ["4"] and "Failed: 1 new survivor" in top


def test_the_page_counts_new_survivors_apart_from_the_baseline_s(report):
    page = GateReport(report).render("html")
    killed, new, accepted = map(int, re.findall(r">(\d+)</td>", page))
    assert (new, accepted) == (1, sum(entry["accepted"] for entry in report["mutants"])) and killed * accepted
