"""`headcheck grade` from end to end, on the small example assignment."""

import contextlib
import csv
import io
import json
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest

from headcheck import api, sandbox
from headcheck.cli import main
from headcheck.course.assignment import load_assignment
from headcheck.course.options import Options
from headcheck.grading import grader
from headcheck.support.errors import HarnessError
from headcheck.support.schema import schema

EXAMPLE = Path(__file__).parents[2] / "examples" / "intervals"
REFERENCE = (EXAMPLE / "reference.py").read_text()
WEAK = """\
import intervals

def test_covers():
    assert not intervals.covers([(0, 1)], 1)  # é
"""
STRONG = (
    WEAK
    + """
import pytest
from helpers import TOUCHING

def test_merge(nested):
    assert intervals.merge(TOUCHING) == [(0, 3)]
    assert intervals.merge(nested) == [(0, 5)]
    assert intervals.length(nested) == 5

def test_empty():
    with pytest.raises(ValueError):
        intervals.merge([(1, 1)])
"""
)
CONFTEST = "import pytest\n\n@pytest.fixture\ndef nested():\n    return [(0, 5), (1, 2)]\n"


def grade(source, out, *options, assignment=EXAMPLE):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        arguments = [source, "--out", out, "--assignment", assignment, "--allow-uncontained", *options]
        code = main(["grade", *map(str, arguments)])
    return code, text.getvalue()


def grades(out):
    rows = csv.DictReader((out / "grades.csv").read_text("utf-8").splitlines())
    return {row["submission"]: (row["score"][:4], row["passed"], row["points"]) for row in rows}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("graded")
    shutil.copytree(EXAMPLE, root / "assignment")
    files = {
        "studenta_1_10_test_intervals-1.py": STRONG.replace("\n", "\r\n").encode("utf-16"),
        "studenta_1_11_helpers-1.py": "TOUCHING = [(2, 3), (0, 2)]".encode("utf-8-sig"),
        "studenta_1_12_conftest.py": CONFTEST,
        "studenta_1_13_intervals-2.py": REFERENCE,
        "studentb_LATE_2_14_My Tests.py": WEAK.encode("cp1252"),
        "studentc_3_15_test_intervals.py": "def test_a(:\n",
        "studentd_4_16_test_intervals.py": "import os\n\ndef test_a():\n    assert os._exit(0)\n",
        "studente_5_17_essay.pdf": "",
    }
    with zipfile.ZipFile(root / "class.zip", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    names = "".join(f"Student {letter},{number}\n" for number, letter in enumerate("ABCDEF", 1))
    (root / "roster.csv").write_text("name,canvas id\n" + names)
    options = ("--roster", root / "roster.csv", "--seed", 7)
    return root, *grade(root / "class.zip", root / "out", *options, assignment=root / "assignment")


@pytest.fixture
def graded(first_run, tmp_path):
    """A copy of that run's folders, to run again on."""
    root = shutil.copytree(first_run[0], tmp_path / "copy")

    def again(*options):
        roster = ("--roster", root / "roster.csv")
        return grade(root / "class.zip", root / "out", *roster, *options, assignment=root / "assignment")

    return SimpleNamespace(root=root, out=root / "out", again=again)


def test_a_canvas_download_as_students_hand_it_in(first_run):
    root, code, text = first_run
    assert code == 1, text
    assert grades(root / "out") == {
        "studenta": ("1", "true", "10"),
        "studentb": ("0.16", "false", "1"),
        "studentc": ("0", "", ""),
        "studentd": ("0", "false", "0"),
        "studente": ("0", "", ""),
        "Student F": ("0", "false", "0"),
    }
    assert "Protections on: " in text
    assert "3 graded, 1 passed, 2 to review, 1 missing." in text
    assert "Look at: studentc: test_intervals.py: cannot be loaded: SyntaxError" in text
    assert "Look at: No intervals.py was handed in, so that part earned 0: studentb, studentd." in text
    assert "Look at: No test counts, so that part earned 0: studentd." in text
    assert "Student B,2,,,,1" in (root / "out" / "canvas.csv").read_text().splitlines()
    assert "SyntaxError" in (root / "out" / "feedback" / "studentc.txt").read_text()
    for path in (root / "out" / "reports").iterdir():
        jsonschema.validate(json.loads(path.read_text("utf-8")), schema("grade"))


def test_new_points_and_overrides_run_nothing(graded, monkeypatch):
    monkeypatch.setattr(grader, "check_folder", None)
    settings = graded.root / "assignment" / "assignment.toml"
    settings.write_text(settings.read_text().replace("tests = 6", "tests = 12"))
    with (graded.out / "overrides.csv").open("a") as file:
        file.write("Student F,9,,yes,handed in by email\nstudentc,1,,,\nstudente,0,,,\n")
    for _ in range(2):
        code, text = graded.again("--seed", 7)
        assert (code, "5 kept from an earlier run." in text) == (0, True)
        assert grades(graded.out)["studenta"] == ("1", "true", "16")
        assert grades(graded.out)["studentc"] == ("0", "", "1")
        assert grades(graded.out)["Student F"] == ("0", "true", "9")


def test_the_python_interface_returns_the_class_and_prints_nothing(graded, capsys):
    keywords = {"assignment": graded.root / "assignment", "roster": graded.root / "roster.csv", "seed": 7}
    report = api.grade(graded.root / "class.zip", graded.out, allow_uncontained=True, **keywords)
    assert capsys.readouterr() == ("", "")
    jsonschema.validate(report.to_dict(), schema("class"))
    assert (bool(report), report.reused) == (False, 5)
    assert [student["points"] for student in report.students] == [0, 10, 1, None, 0, None]
    assert 'errors="2"' in report.render("junit") and "Pitfalls most missed" in report.render("html")
    with pytest.raises(api.UsageError, match="add --date-order"):
        api.grade(graded.root / "class.zip", graded.out, due="1/2/2026", **keywords)


def test_the_folder_remembers_its_options_and_refuses_another_assignment(graded, capsys):
    (graded.root / "mine.csv").write_text("submission,points\nstudentc,3\nstudente,4\n")
    graded.again("--overrides", graded.root / "mine.csv", "--column", "HW (1)")
    before = {name: (graded.out / name).read_bytes() for name in ("grades.csv", "canvas.csv")}
    root = graded.root.rename(graded.root.with_name("moved"))
    words = ["grade", str(root / "class.zip"), "--out", str(root / "out"), "--allow-uncontained"]
    assert main(words) == 0
    assert "5 kept from an earlier run." in capsys.readouterr().out

    namesake = shutil.copytree(EXAMPLE, root / "namesake")
    (namesake / "test_model.py").write_text("def test_of_next_week():\n    assert True\n")
    for other in ("heads", namesake):
        assert main([*words, "--assignment", str(other)]) == 2
        assert "holds the grades of intervals" in capsys.readouterr().err
    (root / "mine.csv").unlink()
    assert main(words) == 2
    assert "mine.csv, which is gone" in capsys.readouterr().err
    assert {name: (root / "out" / name).read_bytes() for name in before} == before


@pytest.mark.parametrize(
    "name", ["grades.csv", "index.html", "reports/a.json", "feedback/a.txt", ".unpacked/a"]
)
def test_someone_elses_files_are_not_overwritten(lay_out, name):
    out = lay_out({"reports/lab1.txt": "a report", name: "mine"}, "course")
    code, text = grade(lay_out({"a/test_a.py": WEAK}), out)
    assert (code, "was not written by `headcheck grade`" in text, (out / name).read_text()) == (
        2,
        True,
        "mine",
    )


def test_an_override_that_is_older_than_the_work_is_flagged_until_it_is_confirmed(lay_out, tmp_path):
    root, out, sheet = lay_out({"a/notes.rar": ""}), tmp_path / "out", tmp_path / "o.csv"
    flagged = []
    for work, reason in (("", "broken"), (WEAK, "broken"), (WEAK, "broken"), (WEAK, "still")):
        sheet.write_text(f"submission,points,reason,score\na,5,{reason},9\n")
        if work:
            (root / "a" / "test_a.py").write_text(work)
        text = grade(root, out, "--overrides", sheet)[1]
        flagged.append("The override for a is older than their work, which now earns 1." in text)
        assert "Look at: o.csv: these columns are not read, and change no grade: score." in text
    assert flagged == [False, True, True, False]


def test_the_page_groups_the_class_by_fault_and_doubts_what_nearly_all_fail(lay_out, tmp_path):
    closed = REFERENCE.replace("point < end", "point <= end")
    files = {f"s{n}/intervals.py": closed for n in range(3)} | {
        "s0/intervals.py": closed.replace("<= merged", "< merged")
    }
    _, text = grade(lay_out(files), tmp_path / "out", "--hints", "none")
    assert "The assignment may be at fault: at least 3 of 3 implementations fail test_covers." in text
    page = " ".join(re.sub("<[^>]*>", " ", (tmp_path / "out" / "index.html").read_text("utf-8")).split())
    assert (
        "closed the end is held s0 , s1 , s2 3 (100%) touching intervals that touch stay apart s0 1" in page
    )
    assert "Submission merge covers length refusals Mean 67% 0% 100% 100% s0 0 0 s1 0" in page
    assert "known fault" not in (tmp_path / "out" / "feedback" / "s0.txt").read_text("utf-8")


def test_a_damaged_record_is_graded_again(graded):
    path = graded.out / "reports" / "studentb.json"
    record = json.loads(path.read_text("utf-8"))
    del record["check"]["mutate"]["mutants"][0]["held_out"]
    path.write_text(json.dumps(record))
    assert "4 kept from an earlier run." in graded.again("--seed", 7)[1]
    assert grades(graded.out)["studentb"][2] == "1"


@pytest.mark.parametrize("error", [HarnessError("the worker died"), OSError(28, "the worker died")])
def test_a_failure_of_ours_is_blank_and_exits_3(graded, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(grader, "check_folder", fail)
    (graded.out / "reports" / "studentb.json").unlink()
    code, text = graded.again("--seed", 7)
    assert (code, grades(graded.out)["studentb"], grades(graded.out)["studenta"][2]) == (
        3,
        ("", "", ""),
        "10",
    )
    assert re.search("Look at: studentb: .*the worker died", text)


def test_no_line_that_grade_prints_commands_a_log(lay_out, tmp_path):
    code, text = grade(lay_out({"::error::a/work.rar": ""}, "class.zip"), tmp_path / "out")
    assert code == 1 and "error::a" in text
    assert not [line for line in text.splitlines() if line.lstrip().startswith("::")]


def test_a_broken_setup_is_not_a_class_of_zeros(lay_out, tmp_path):
    assignment = shutil.copytree(EXAMPLE, tmp_path / "assignment")
    (assignment / "decoys" / "by_points.py").write_text("import not_installed\n")
    code, text = grade(lay_out({"a/test_a.py": WEAK}), tmp_path / "out", assignment=assignment)
    assert (code, grades(tmp_path / "out")) == (3, {"a": ("", "", "")}), text


@pytest.mark.parametrize("part", ["mutate", "verify"])
def test_work_earns_nothing_only_where_a_trivial_control_runs(part, tmp_path, monkeypatch):
    problems = iter(["theirs", "ours", "theirs", None, "theirs"])
    monkeypatch.setattr(grader, "check_folder", lambda *_: SimpleNamespace(findings=[], unexplained=[]))
    monkeypatch.setattr(
        grader, "check_report", lambda _: {"mutate": None, "verify": None, part: {"problem": next(problems)}}
    )
    check = grader.Checker(load_assignment(EXAMPLE), None, Options())
    with pytest.raises(HarnessError, match=r"even a trivial .* fails here: ours"):
        check(tmp_path)
    assert [check(tmp_path)[part]["problem"] for _ in range(2)] == ["theirs", "theirs"]


def test_a_replay_uses_the_recorded_seed_and_changes_no_grade(graded):
    before = (graded.out / "grades.csv").read_bytes()
    code, text = graded.again("--only", "Student B")
    assert (code, "Not as recorded" in text) == (0, False)
    assert "Replayed with seed 7" in text
    assert "The verdicts are the same" in text

    path = graded.out / "reports" / "studentb.json"
    record = json.loads(path.read_text("utf-8"))
    record["inputs"]["versions"]["pytest"] = "1.0"
    next(m for m in record["check"]["mutate"]["mutants"] if m["id"] == "closed")["status"] = "survived"
    path.write_text(json.dumps(record))
    code, text = graded.again("--only", "studentb")
    assert code == 1
    assert f"Not as recorded: pytest was 1.0, and is {pytest.__version__} here." in text
    assert "mutant closed: was survived, is now killed" in text
    assert json.loads(path.read_text()) == record
    assert (graded.out / "grades.csv").read_bytes() == before


def test_bad_input_is_refused_before_anything_changes(graded):
    before = (graded.out / "grades.csv").read_bytes()
    cases = [
        (("--only", "studentz"), "nobody in the class"),
        (("--only", "Student F"), "has no submission"),
        (("--overrides", graded.root / "absent.csv"), "absent.csv: No such file"),
        (("--roster", graded.out / "canvas.csv"), "would be written over it"),
        (("--out", graded.root / "roster.csv"), "would be written over it"),
        (("--out", sys.prefix), "must be hidden from student code, but holds Python"),
    ]
    for options, message in cases:
        code, text = graded.again(*options)
        assert (code, message in text) == (2, True), text
    assert (graded.out / "grades.csv").read_bytes() == before


def test_a_missing_protection_stops_the_run_unless_told(lay_out, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sandbox, "available", lambda: [sandbox.Protection("files", False, "no Landlock")])
    root, out = lay_out({"a/test_a.py": WEAK}), tmp_path / "out"
    assert main(["grade", str(root), "--out", str(out), "--assignment", str(EXAMPLE)]) == 2
    said = capsys.readouterr()
    assert "Protection MISSING: files: no Landlock" in said.out
    assert "--allow-uncontained" in said.err
    assert not out.exists()
    assert grade(root, out)[0] == 0
    assert json.loads((out / "reports" / "a.json").read_text("utf-8"))["inputs"]["protections"] == []


def test_student_code_reads_neither_the_class_nor_the_results(lay_out, tmp_path, monkeypatch):
    if not all(protection.on for protection in sandbox.available()):
        pytest.skip("needs containment")
    # What is on the import path is readable, unless it is hidden.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assignment = shutil.copytree(EXAMPLE, tmp_path / "assignment")
    (tmp_path / "public.txt").write_text("public")
    (tmp_path / "roster.csv").write_text("name\na\nb\n")
    secrets = ["class/b/notes.txt", "out/overrides.csv", "roster.csv", "assignment/mutants/closed.toml"]
    tests = "".join(
        f"def test_{number}():\n    assert open({str(tmp_path / name)!r}).read()\n"
        for number, name in enumerate(["public.txt", *secrets])
    )
    root = lay_out({"a/test_a.py": tests, "b/notes.txt": "mine", "b/test_b.py": WEAK})
    assert grade(root, tmp_path / "out", "--roster", tmp_path / "roster.csv", assignment=assignment)[0] == 0
    results = json.loads((tmp_path / "out/reports/a.json").read_text("utf-8"))["check"]["mutate"]["tests"]
    assert [test["valid"] for test in results] == [True, False, False, False, False]


def test_feedback_keeps_to_the_hint_level_and_says_nothing_of_held_out_mutants(lay_out, tmp_path):
    patch = 'title = "SECRET title"\nsymptom = "SECRET symptom"\nhints = ["SECRET hint"]\n[[edits]]\n'
    settings = f'extends = {json.dumps(str(EXAMPLE))}\n[held_out]\nmutants = "secret"\n'
    own = {
        "assignment.toml": settings,
        "secret/h1.toml": patch + 'old = "point < end"\nnew = "point < end + 1"\n',
        "secret/h2.toml": patch + 'old = "sum(end - start"\nnew = "sum(end + start"\n',
    }
    assignment, root, out = lay_out(own, "own"), lay_out({"a/test_a.py": WEAK}), tmp_path / "out"
    told = {}
    for level in ("none", "function", "symptom"):
        assert grade(root, out, "--hints", level, assignment=assignment)[0] == 0
        told[level] = (out / "feedback" / "a.txt").read_text("utf-8")
        held_out = [line.split() for line in told[level].splitlines() if line.startswith(("h1", "h2"))]
        assert held_out == [["h1", "killed", "held", "out"], ["h2", "survived", "held", "out"]]
        assert "SECRET" not in told[level]
    assert ["in length" in text for text in told.values()] == [False, True, True]
    assert ["The length is too great" in text for text in told.values()] == [False, False, True]
    assert "SECRET title" in (out / "index.html").read_text("utf-8")


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("how", ["SIGKILL", pytest.param("SIGINT", marks=pytest.mark.full)])
def test_a_killed_run_resumes(lay_out, tmp_path, how, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    root, out = lay_out({f"s{n}/test_a.py": f"{WEAK}# {n}\n" for n in range(3)}), tmp_path / "out"
    command = [sys.executable, "-m", "headcheck", "grade", root, "--out", out, "--assignment", EXAMPLE]
    command += ["--allow-uncontained", "--jobs", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 120
        while not list(out.glob("reports/*.json")) and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        process.send_signal(getattr(signal, how))
    assert process.returncode == {"SIGKILL": -9, "SIGINT": 130}[how]
    done = {path: path.stat().st_mtime_ns for path in out.glob("reports/*.json")}
    assert 0 < len(done) < 3
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"{len(done)} kept from an earlier run." in text
    assert {path: path.stat().st_mtime_ns for path in done} == done
    assert grades(out) == {f"s{n}": ("0.16", "false", "1") for n in range(3)}


@pytest.mark.full
def test_grades_are_the_same_at_any_jobs_and_beside_a_hang(lay_out, tmp_path):
    files = {f"s{n:02}/test_a.py": f"{WEAK}# {n}\n" for n in range(20)}
    root = lay_out(files | {"s05/test_hang.py": "def test_hang():\n    while True:\n        pass\n"})
    for jobs in (1, 4):
        assert grade(root, tmp_path / str(jobs), "--jobs", jobs, "--timeout", 1)[0] == 0
    assert set(grades(tmp_path / "1").values()) == {("0.16", "false", "1")}
    assert (tmp_path / "1" / "grades.csv").read_bytes() == (tmp_path / "4" / "grades.csv").read_bytes()
