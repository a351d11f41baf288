"""What users stored with a released headcheck opens whole."""

import csv
import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from headcheck import cli
from headcheck.impl import heads
from headcheck.support.schema import require

DATA = Path(__file__).parent / "data"
COURSE = ["--assignment", "course/assignment.toml"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA, tmp_path / "data"))


def stored(name):
    return json.loads((DATA / name).read_text())


def report_of(*words):
    path = Path.cwd() / "new.json"
    code = cli.main([*map(str, words), "--json", str(path)])
    report = json.loads(path.read_text())
    assert code == (not report["passed"])
    return report


def fields(value, path=""):
    """The path of every key in a JSON document."""
    if isinstance(value, list):
        return {field for item in value for field in fields(item, path)}
    if isinstance(value, dict):
        return {f for key, item in value.items() for f in (f"{path}.{key}", *fields(item, f"{path}.{key}"))}
    return set()


def verdicts(report):
    return {mutant["id"]: (mutant["status"], mutant.get("accepted")) for mutant in report["mutants"]}


def test_a_classifier_and_a_head_compute_what_they_did():
    was = stored("outputs.json")
    model, config = heads.load_classifier("classifier")
    logits, _ = model(torch.tensor(was["ids"]), attn_mask=torch.tensor(was["mask"]).bool())
    np.testing.assert_allclose(logits.detach(), was["logits"], atol=1e-5)
    assert config == stored("classifier/config.json")
    probabilities = heads.head_probs(heads.load_linear_head("head.json"), was["embeddings"])
    np.testing.assert_allclose(probabilities, was["probs"], rtol=1e-12)


@pytest.mark.parametrize("path", sorted(DATA.glob("**/reports/*.json")), ids=lambda path: path.stem)
def test_a_stored_report_fits_todays_schema(path):
    report = json.loads(path.read_text())
    require(report, report["format"].removeprefix("headcheck."), path)
    assert report["version"] == 1


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("verify", ["verify", "class/student-a/intervals.py"]),
        ("mutate", ["mutate", "class/student-b"]),
        ("check", ["check", "class/student-a"]),
        ("soundness", ["assignment"]),
    ],
)
def test_an_assignment_gives_the_verdict_and_the_fields_that_it_gave(name, words):
    was, now = stored(f"reports/{name}.json"), report_of(*words, *COURSE)
    assert fields(was) <= fields(now)
    assert [now.get(key) for key in ("passed", "score")] == [was.get(key) for key in ("passed", "score")]


def table(folder):
    return list(csv.DictReader((folder / "grades.csv").read_text("utf-8").splitlines()))


def test_a_grades_folder_of_the_second_release_keeps_its_grades():
    folder = Path("a5d406f", "grades")
    words = ["grade", "class", "--out", str(folder), "--roster", "roster.csv", "--allow-uncontained", *COURSE]
    assert cli.main(words) == 0
    was = table(DATA / folder)
    assert [{column: row[column] for column in was[0]} for row in table(folder)] == was


@pytest.mark.parametrize("folder", ["grades", "a5d406f/grades"])
def test_a_grades_folder_asks_once_for_the_options_that_it_did_not_record(folder, capsys):
    words = ["grade", "class", "--out", folder, "--allow-uncontained"]
    for given, said in [
        ([], "graded with --assignment"),
        (COURSE, "graded with --roster"),
        (["--roster", "roster.csv", "--assignment", "heads"], "is another assignment"),
    ]:
        assert cli.main([*words, *given]) == 2
        assert said in capsys.readouterr().err
    assert table(Path(folder)) == table(DATA / folder)


def test_a_grades_folder_keeps_its_grades_and_its_override(capsys):
    words = ["grade", "class", "--out", "grades", "--roster", "roster.csv", "--allow-uncontained", *COURSE]
    assert cli.main([*words, "--only", "student-b"]) == 0
    assert "are the same as" in capsys.readouterr().out
    assert cli.main(["grade", "class", "--out", "grades", "--allow-uncontained"]) == 0
    was, now = table(DATA / "grades"), table(Path("grades"))
    assert [{column: row[column] for column in was[0]} for row in now] == was
    assert was[2]["points"] == "7.5"
    for name in ("overrides.csv", "canvas.csv"):
        assert Path("grades", name).read_text("utf-8") == (DATA / "grades" / name).read_text("utf-8")


def test_generated_mutants_keep_their_ids(monkeypatch, capsys):
    monkeypatch.chdir("project")
    assert (
        cli.main(["mutate", "--generated", "--list", "--source", "prices.py", "--source", "pooling.py"]) == 0
    )
    listed = set(re.findall(r"\S+:[0-9a-f]{8}", capsys.readouterr().out))
    for path in ("mutant-ids.txt", "a5d406f/mutant-ids.txt"):
        assert set((DATA / path).read_text().split()) <= listed


def test_a_baseline_and_equivalents_pass_the_gate_that_they_passed(monkeypatch):
    monkeypatch.chdir("project")
    was = stored("a5d406f/reports/generated.json")
    now = report_of("mutate", "--generated", "--baseline", "../a5d406f/baseline.txt")
    assert now["passed"] and now["stale"] == [] and fields(was) <= fields(now)
    assert verdicts(was).items() <= verdicts(now).items()


def test_a_baseline_from_before_the_structural_operators_accepts_what_it_did_and_no_more(monkeypatch):
    monkeypatch.chdir("project")
    was, now = stored("reports/generated.json"), report_of("mutate", "--generated")
    assert now["problems"] == ["1 new survivor"] and now["stale"] == [] and fields(was) <= fields(now)
    assert verdicts(was).items() <= verdicts(now).items()
    assert report_of("mutate", "--generated", "--update-baseline")["passed"]


def test_shards_merge():
    shards = ["reports/shard-1.json", "reports/shard-2.json"]
    pages = ["--html", "a.html", "--junit", "a.xml", "--stryker", "stryker.json"]
    was, now = (
        stored("reports/generated.json"),
        report_of("mutate", "--generated", "--merge", *shards, *pages),
    )
    assert (now["passed"], now["score"], verdicts(now)) == (True, was["score"], verdicts(was))


def test_a_benchmark_history_is_extended():
    history = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "pooling" / "history.py"))
    runs = history["append"](Path("pooling-history.json"), "cpu", [], {})
    assert runs[:-1] == stored("pooling-history.json")["runs"] != []
