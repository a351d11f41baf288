"""The class run around a scripted engine: a test file here just lists the mutants that it kills."""

import csv
import json
import threading
from dataclasses import replace
from html.parser import HTMLParser

import jsonschema
import pytest

from headcheck.course.marks import mark, rounded
from headcheck.course.patches import Curated
from headcheck.course.points import Points
from headcheck.grading.classes import changed_conditions, changed_verdicts
from headcheck.grading.intake import open_class
from headcheck.grading.overrides import Override
from headcheck.grading.people import Enrolled, Person
from headcheck.grading.roster import enrol
from headcheck.grading.run import Grader, grade_class, publish
from headcheck.grading.store import open_store
from headcheck.support.errors import HarnessError, UsageError
from headcheck.support.schema import schema

IDS = ["s1", "m1", "m2", "m3"]
WEIGHTS = Points(tests=60, implementation=40, cap=0.5)


def report(killed, verify=None):
    mutants = [
        {
            "id": id,
            "status": "killed" if id in killed else "survived",
            "required": id == "s1",
            "graded": id in IDS,
        }
        for id in [*IDS, "x1"]
    ]
    score = sum(id in killed for id in IDS) / len(IDS)
    passed = score >= 0.75 and "s1" in killed
    tests = [{"id": "test_a", "valid": True}] if killed else []
    properties = [{"name": "pooling", "status": "passed" if verify == 1 else "failed"}]
    return {
        "passed": passed,
        "mutate": {"passed": passed, "score": score, "mutants": mutants, "tests": tests},
        "verify": None
        if verify is None
        else {"passed": verify == 1, "score": verify, "properties": properties},
    }


@pytest.fixture
def checked():
    return []


@pytest.fixture
def grader(checked):
    def check(folder):
        text = " ".join(path.read_text() for path in folder.glob("test_*.py"))
        checked.append(text)
        if "break" in text:
            raise HarnessError("the worker died in secret-mutant.toml")
        if "bug" in text:
            raise KeyError("oops")
        module = folder / "heads.py"
        return report(text.split(), float(module.read_text()) if module.exists() else None)

    inputs = {"assignment": "one", "seed": 0, "versions": {"python": "3.11"}, "protections": ["files"]}
    pitfalls = [Curated(id, "heads", (), f"<b>fault</b> {id}", required=id == "s1") for id in IDS]
    return Grader("Heads", "heads", WEIGHTS, pitfalls, inputs, check, lambda check: "details")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(out, grader):
    def run(root, grader=grader, roster=None, overrides=None, jobs=2):
        with open_class(root, ["heads"]) as found, open_store(out) as store:
            students, notes = enrol(found.submissions, roster)
            done = {
                d.row.student.name: d.row for d in grade_class(students, overrides or {}, grader, store, jobs)
            }
            publish([done[s.name] for s in students], grader, store, "Heads", notes)
        return {row["submission"]: row for row in table(out / "grades.csv")}

    return run


def table(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def brief(rows):
    return {name: (row["score"], row["passed"], row["points"], row["status"]) for name, row in rows.items()}


@pytest.mark.parametrize(
    ("killed", "verify", "tests", "implementation", "capped"),
    [
        (IDS, 1, 60, 40, False),
        (["s1", "m1", "m2"], None, 45, 0, False),
        (["m1", "m2", "m3"], 0.5, 30, 20, True),
        (["m1", "x1"], 1 / 3, 15, 13.33, False),
        ([], None, 0, 0, False),
    ],
)
def test_points(killed, verify, tests, implementation, capped):
    marks = mark(report(killed, verify), WEIGHTS)
    assert (marks.tests, marks.implementation, marks.capped) == (tests, implementation, capped)
    assert marks.points == pytest.approx(tests + implementation)


def test_halves_go_to_the_student():
    assert [rounded(x) for x in (0.125, 2.675, 1.005)] == [0.13, 2.68, 1.01]


CLASS = {
    "studenta_1_10_test_heads.py": "s1 m1 m2 m3",
    "studenta_1_11_heads.py": "0.5",
    "studentb_LATE_2_12_test_heads.py": "m1 m2 m3",
    "studentc_3_13_test_heads.py": "break",
    "studentd_4_14_test_heads.py": "bug",
    "studente_5_15_work.zip": "not a zip",
    "studentf_6_16_essay.txt": "",
}


def test_one_bad_submission_affects_no_other_and_is_no_zero(run, lay_out, out):
    rows = run(lay_out(CLASS))
    assert brief(rows) == {
        "studenta": ("1", "true", "80", "graded"),
        "studentb": ("0.75", "false", "30", "graded"),
        "studentc": ("", "", "", "error"),
        "studentd": ("", "", "", "error"),
        "studente": ("", "", "", "refused"),
        "studentf": ("0", "false", "0", "graded"),
    }
    assert list(rows["studenta"])[:4] == ["submission", "score", "passed", "points"]
    assert (rows["studentb"]["late"], rows["studentb"]["required_missed"]) == ("true", "s1")
    points = ["80", "30", "", "", "", "0"]
    assert {r["ID"]: r["Heads"] for r in table(out / "canvas.csv")} == {"1": "80", "2": "30", "6": "0"}
    assert [r["Grade"] for r in table(out / "moodle.csv")] == points
    jsonschema.Draft202012Validator.check_schema(schema("grade"))
    for name in rows:
        jsonschema.validate(json.loads((out / "reports" / f"{name}.json").read_text()), schema("grade"))
    assert not (out / ".unpacked").exists()


def test_feedback(run, lay_out, out):
    run(lay_out(CLASS), overrides={"studentb": Override(adjust=-5, reason="a day late")})
    assert (out / "feedback" / "studentb.txt").read_text().splitlines() == [
        "Heads: studentb",
        "",
        "25 of 100 points. Not passed.",
        "Tests: 30 of 60.",
        "  They killed 3 of the 4 graded mutants: 60 × 3/4 = 45.",
        "  While a required mutant survives (s1), the most is 60 × 0.5 = 30.",
        "Implementation: 0 of 40.",
        "  None was found.",
        "Together: 30 + 0 = 30.",
        "Your instructor changed the points by -5, from 30 to 25: a day late",
        "Handed in late.",
        "",
        "details",
    ]
    failed = (out / "feedback" / "studentc.txt").read_text()
    assert "it is not a zero" in failed
    assert "secret" not in failed


def test_a_rosters_canvas_id_is_not_imported_as_an_sis_id(run, lay_out, out):
    run(
        lay_out({"studenta_11_1_test_heads.py": "s1"}),
        roster=[Enrolled(Person("Student A", student_id="11"))],
    )
    assert (out / "canvas.csv").read_text().splitlines()[1] == "Student A,11,,,,15"


def test_moodle_import(run, lay_out, out):
    root = lay_out({"Student Á_7_assignsubmission_file/test_heads.py": "s1"})
    run(root)  # without a worksheet, nothing says that 7 is not the number of a group
    assert table(out / "moodle.csv")[0]["Identifier"] == ""
    run(root, roster=[Enrolled(Person("Student Á", moodle_id="7"))])
    assert (out / "moodle.csv").read_text("utf-8").splitlines() == [
        "Identifier,Full name,Email address,Grade,Last modified (grade)",
        "Participant 7,Student Á,,15,",
    ]


def test_missing_work_is_zero_only_when_every_submission_has_an_owner(run, lay_out):
    roster = [Enrolled(Person(name)) for name in ("a", "b")]
    assert brief(run(lay_out({"a/test_heads.py": "s1"}), roster=roster))["b"] == (
        "0",
        "false",
        "0",
        "missing",
    )
    assert brief(run(lay_out({"bee/test_heads.py": "s1"}), roster=roster))["b"] == ("", "", "", "missing")


def test_new_points_and_overrides_run_no_tests(run, lay_out, grader, checked):
    root = lay_out(
        {"a/test_heads.py": "s1", "b/test_heads.py": "s1 m1", "c/test_heads.py": "m1", "d.rar": ""}
    )
    run(root)
    doubled = replace(grader, weights=Points(tests=120, implementation=0, cap=1))
    overrides = {"b": Override(99, passed=True), "c": Override(adjust=-50), "d": Override(7)}
    assert brief(run(root, doubled, overrides=overrides)) == {
        "a": ("0.25", "false", "30", "graded"),
        "b": ("0.5", "true", "99", "graded"),
        "c": ("0.25", "false", "0", "graded"),
        "d": ("", "", "7", "refused"),
    }
    assert run(root)["b"]["points"] == "30"
    assert len(checked) == 3


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"assignment": "two"}, {"versions": {}}, {"protections": []}]
)
def test_anything_that_can_change_a_verdict_regrades(run, lay_out, grader, checked, change):
    root = lay_out({"a/test_heads.py": "s1"})
    run(root)
    run(root, replace(grader, inputs=grader.inputs | change))
    assert len(checked) == 2


def test_only_changed_failed_and_damaged_work_is_redone(run, lay_out, out, checked):
    texts = {"a": "s1", "b": "m1", "c": "break", "d": "m2", "e": "m3"}
    run(lay_out({f"{name}/test_heads.py": text for name, text in texts.items()}))
    checked.clear()
    (out / "reports" / "d.json").write_text("{")
    (out / "reports" / "e.json").write_text('{"version": 1}')
    assert run(lay_out({"b/test_heads.py": "m1 s1"}))["b"]["score"] == "0.5"
    assert sorted(checked) == ["break", "m1 s1", "m2", "m3"]


def test_a_newer_report_is_not_overwritten(run, lay_out, out):
    root = lay_out({"a/test_heads.py": "s1"})
    run(root)
    (out / "reports" / "a.json").write_text('{"version": 2}')
    with pytest.raises(UsageError, match="newer headcheck"):
        run(root)


def test_a_run_cut_short_is_not_recorded(lay_out, grader, out):
    started, cut, threads = threading.Event(), threading.Event(), []

    def check(folder):
        if (folder / "test_slow.py").exists():
            threads.append(threading.current_thread())
            started.set()
            cut.wait(30)
            return report([])
        started.wait(30)
        return report(IDS)

    with (
        open_class(lay_out({"a/test_a.py": "", "b/test_slow.py": ""}), ["heads"]) as found,
        open_store(out) as store,
    ):
        results = grade_class(enrol(found.submissions, None)[0], {}, replace(grader, check=check), store, 2)
        next(results)
        results.close()
        cut.set()
        threads[0].join(30)
    assert [path.name for path in (out / "reports").iterdir()] == ["a.json"]


def test_submissions_run_together_and_are_unpacked_only_as_needed(run, lay_out, grader, out):
    three, unpacked = threading.Barrier(3, timeout=30), []

    def check(folder):
        three.wait()
        unpacked.append(len(list(folder.parent.iterdir())))
        three.wait()
        return report(IDS)

    run(lay_out({f"s{n}/test_heads.py": "" for n in range(12)}), replace(grader, check=check), jobs=3)
    assert unpacked == [3] * 12


def test_one_grader_to_a_folder(out):
    with open_store(out), pytest.raises(UsageError, match="another `headcheck grade`"), open_store(out):
        pass
    with open_store(out) as store:
        assert store.scratch.is_dir()


def test_an_edited_file_is_kept_before_it_is_rewritten(run, lay_out, out):
    root = lay_out({"a/test_heads.py": "s1"})
    run(root)
    run(root, overrides={"a": Override(1)})
    assert not (out / "edited").exists()
    for name in ("grades.csv", "feedback/a.txt"):
        (out / name).write_text(f"my own {name}")
    assert run(root)["a"]["points"] == "15"
    assert sorted(path.read_text() for path in (out / "edited").iterdir()) == [
        "my own feedback/a.txt",
        "my own grades.csv",
    ]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += [data.strip()] if data.strip() else []


def test_the_page_counts_what_was_missed(run, lay_out, out):
    run(lay_out(CLASS | {"studentg_7_17_test_heads.py": "m1"}))
    page = Page(out / "index.html")
    start = page.text.index("Of the 3 suites with a test that counts")
    assert page.text[start + 1 : start + 8] == [
        *("s1", "<b>fault</b> s1", "required", "2 (67%)"),
        *("m2", "<b>fault</b> m2", "1 (33%)"),
    ]
    cells = "".join(attrs["class"] for tag, attrs in page.tags if attrs.get("class") in ("c", "s"))
    assert cells == "cccc" + "sccc" + "scss"
    bars = [attrs["title"] for _, attrs in page.tags if attrs.get("style") == "height: 100.0%"]
    assert bars == ["0 to under 10", "10 to under 20", "30 to under 40", "80 to under 90"]
    start = page.text.index("studenta")
    assert page.text[start + 1 : start + 5] == ["80", "60", "20", "yes"]


def test_users_text_stays_text(run, lay_out, out):
    name = '=x"><script>alert(1)<script> {{ 7 }}'
    files = {f"{name}/test_heads.py": "s1", f"{name}/<img src=x>.rar": ""}
    rows = run(lay_out(files, "class.zip"), overrides={name: Override(1, reason='"><img src=x>')})
    page = Page(out / "index.html")
    assert list(rows) == ["'" + name]
    assert name in page.text
    assert not [tag for tag, attrs in page.tags if tag in ("script", "img", "link") or "src" in attrs]


def test_a_replay_says_what_differs():
    inputs = {"seed": 0, "versions": {"torch": "2.11", "numpy": "2"}, "files": "a", "protections": ["files"]}
    old = {"inputs": inputs, "check": report(["s1"])}
    changes = {"versions": {"torch": "2.13", "numpy": "2"}, "files": "b", "protections": []}
    new = {"inputs": inputs | changes, "check": report(["m1"])}
    assert changed_verdicts(old, old) == changed_conditions(old, old) == []
    assert changed_verdicts(old, new) == [
        "mutant s1: was killed, is now survived",
        "mutant m1: was survived, is now killed",
    ]
    assert changed_conditions(old, new) == [
        "torch was 2.11, and is 2.13 here",
        "the submission's files have changed",
        "protections: was files, is now none",
    ]
