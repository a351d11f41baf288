"""What a bundle holds, and what writing one may replace."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from headcheck import api
from headcheck.bundles import results, shipping
from headcheck.bundles.results import Grade, Section
from headcheck.cli import main
from headcheck.course.assignment import load_assignment
from headcheck.course.packing import pack
from headcheck.support.files import write_atomic

RETRIEVAL = Path(__file__).parents[2] / "examples" / "retrieval"


def bundle(platform, out, *options):
    return main(["bundle", platform, "--out", str(out), *map(str, options)])


def test_the_package_is_whole_and_can_be_made_again_from_itself(tmp_path):
    archive = zipfile.ZipFile(io.BytesIO(shipping.package()))
    assert {entry.date_time[0] for entry in archive.infolist()} == {1980}
    names = archive.namelist()
    assert {
        "headcheck/cli/__init__.py",
        "headcheck/impl/heads.py",
        "headcheck/templates/class.html",
        "headcheck/schemas/grade.json",
        "headcheck/docs/contracts/heads.md",
        "headcheck/mutants/heads/assignment.toml",
    } < {*names}
    assert not any(name.endswith(".pyc") for name in names)
    archive.extractall(tmp_path)
    code = """
import os, sys
from headcheck.course.assignment import load_assignment
from headcheck.course.assignment_file import built_in
from headcheck.bundles import shipping
assert all(load_assignment(name).path.is_relative_to(os.getcwd()) for name in built_in())
sys.stdout.buffer.write(shipping.package())
"""
    again = zipfile.ZipFile(io.BytesIO(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)))
    assert [(e.filename, e.CRC) for e in again.infolist()] == [
        (e.filename, e.CRC) for e in archive.infolist()
    ]


def test_classroom_gets_no_trace_of_what_is_held_out(tmp_path, course, capsys):
    with (course / "assignment.toml").open("a") as file:
        file.write('\n[rule]\nrequired = ["secret", "touching"]  # a secret comment\n')
    assert bundle("classroom50", tmp_path / "repo", "--assignment", course) == 2
    assert "publishes the reference" in capsys.readouterr().err and not (tmp_path / "repo").exists()
    assert bundle("classroom50", tmp_path / "repo", "--assignment", course, "--publish-answers") == 0
    said = capsys.readouterr().out
    assert "Left out, as students can read the bundle" in said
    files = [path for path in (tmp_path / "repo").rglob("*") if path.is_file() and path.suffix != ".zip"]
    assert not any("secret" in path.name + path.read_text() for path in files)
    packed = load_assignment(tmp_path / "repo/assignment")
    assert [m.id for m in packed.mutants if m.required] == ["touching"] and len(packed.mutants) == 6


def test_an_extension_of_a_built_in_assignment_stands_alone(tmp_path):
    (tmp_path / "assignment.toml").write_text(
        'extends = "heads"\nname = "Devoir é"\n[points]\ntests = 5', "utf-8"
    )
    assert bundle("prairielearn", tmp_path / "out", "--assignment", tmp_path, "--image", "course/hw") == 0
    packed = load_assignment(tmp_path / "out/question/tests/assignment")
    assert (packed.fingerprint, packed.points.tests) == (load_assignment("heads").fingerprint, 5)
    assert all(path.is_relative_to(tmp_path / "out") for path in packed.answers)
    question = json.loads((tmp_path / "out/question/info.json").read_text())
    assert (question["title"], question["externalGradingOptions"]["image"]) == ("Devoir é", "course/hw")


@pytest.mark.parametrize("private", [True, False])
def test_a_package_assignment_is_packed_with_or_without_its_held_out_properties(tmp_path, private):
    original = shutil.copytree(RETRIEVAL, tmp_path / "course")
    shutil.copytree(original / "solution", original / "decoys" / "as_a_package")
    files = pack(load_assignment(original), "whole" if private else "public")
    shutil.rmtree(original)
    for name, data in files.items():
        write_atomic(tmp_path / name, data)
    packed = load_assignment(tmp_path)
    assert (packed.files, packed.banned) == (load_assignment(RETRIEVAL).files, ("heapq",))
    assert packed.decoys["as_a_package"] == packed.files and len(packed.mutants) == 7
    assert any("test_edges" in name for name in files) == (packed.held_out_suite is not None) == private


def test_a_second_bundle_replaces_the_first_but_not_the_question(tmp_path, course):
    out = tmp_path / "out"
    assert bundle("prairielearn", out, "--assignment", course) == 0
    assert not any("secret" in path.name for path in (out / "image").rglob("*"))
    (out / "question/question.html").write_text("mine")
    assert bundle("prairielearn", out, "--assignment", out / "question/tests/assignment") == 2
    assert bundle("prairielearn", out, "--with", "pandas==2.3.0") == 0
    assert not (out / "question/tests/assignment").exists()
    assert (out / "question/question.html").read_text() == "mine"
    assert "pandas==2.3.0\n" in (out / "image/requirements.txt").read_text()


@pytest.mark.parametrize(
    ("platform", "out", "theirs"),
    [
        ("gradescope", "a.zip", "a.zip"),
        ("classroom50", ".", "autograder.py"),
        ("classroom50", "a", "a"),
    ],
)
def test_other_files_are_never_replaced(tmp_path, capsys, platform, out, theirs):
    (tmp_path / theirs).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / theirs).write_text("mine")
    assert bundle(platform, tmp_path / out) == 2
    assert str(tmp_path / theirs) in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("platform", ["gradescope", "classroom50", "prairielearn"])
def test_the_setup_script_parses(tmp_path, platform):
    assert bundle(platform, tmp_path / "b.zip") == 0
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        [script] = [archive.read(name) for name in archive.namelist() if name.endswith("setup.sh")]
    assert subprocess.run(["bash", "-n"], input=script).returncode == 0


def test_a_students_text_stays_text_and_fits():
    text = "::error::x\n##[error]x\n\udc80" + "𝒳" * 100_000
    grade = Grade("<b>", (Section("a", 1, 2, False, text), Section("b", 2, 2, True, text)))
    assert len(results.classroom50(grade)["body"]) < 41_000
    page = results.gradescope(grade)
    assert {page["output_format"], *(test["output_format"] for test in page["tests"])} == {"text"}
    assert (page["score"], results.prairielearn(grade)["score"]) == (3, 0.75)


@pytest.mark.parametrize(
    ("platform", "most"), [("gradescope", 2400), ("classroom50", 900), ("prairielearn", 600)]
)
def test_a_time_limit_that_the_platform_does_not_allow_is_refused(tmp_path, course, platform, most):
    with pytest.raises(api.UsageError, match=f"allows at most {most} seconds"):
        api.bundle(platform, tmp_path / "out", assignment=course, time_limit=most + 1)
    assert not (tmp_path / "out").exists()
    assert (
        api.bundle(
            platform, tmp_path / "out", assignment=course, time_limit=most, publish_answers=True
        ).time_limit
        == most
    )


@pytest.mark.parametrize(
    ("tests", "implementation", "scores"),
    [(5.14, 4, [5, 4]), (5.5, 3.5, [6, 3]), (5.4, 0.1, [5, 1]), (0, 0, [0, 0])],
)
def test_classroom_50_gets_whole_points_that_add_up(tests, implementation, scores):
    grade = Grade("```", (Section("a", tests, 6, False, ""), Section("b", implementation, 4, False, "")))
    written = results.classroom50(grade)
    assert [test["score"] for test in written["result"]["tests"]] == scores
    assert (written["result"]["score"], written["result"]["max-score"]) == (sum(scores), 10)
    assert written["body"].endswith("\n````\n")
