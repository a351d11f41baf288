"""Slips on the command line: a report's path that cannot be right, the wrong file, a forgotten flag."""

from pathlib import Path

import pytest

from headcheck.cli import main
from headcheck.course.runs import suggest_assignment
from headcheck.support.errors import UsageError
from headcheck.support.examples import read_texts


@pytest.mark.parametrize(
    "command",
    [
        "verify",
        "mutate --generated",
        "audit absent",
        "compare",
        "finetune classify",
        "policy fit absent.npy --out head.json",
        "policy score absent.json --text hello",
    ],
)
@pytest.mark.parametrize(
    "report",
    ["kept.csv", "kept.py", "kept.py/report.json", ".", "loop.json", pytest.param("x" * 300, id="long")],
)
def test_a_bad_path_for_the_report_is_refused_first(command, report, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("kept.csv", "kept.py"):
        Path(name).write_text("kept")
    Path("loop.json").symlink_to("loop.json")
    assert main([*command.split(), "--json", report]) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith(f"headcheck: {report}: ")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.csv", "kept.py", "loop.json"]
    assert Path("kept.csv").read_text() == Path("kept.py").read_text() == "kept"


@pytest.mark.parametrize("start", [b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0", b"%PDF-1.7\n"])
def test_a_picture_is_not_read_as_one_text_a_line(start, tmp_path):
    (tmp_path / "texts").write_bytes(start + b"one\ntwo\n")
    with pytest.raises(UsageError, match="a picture or a PDF"):
        read_texts(tmp_path / "texts")


@pytest.mark.parametrize(
    ("names", "noted"),
    [
        (["surgery.py"], True),
        (["test_surgery.py"], True),
        (["surgery.py", "heads.py"], False),
        (["a.py"], False),
    ],
)
def test_failed_work_for_another_assignment_gets_a_note(names, noted, folder, caplog):
    work = folder(dict.fromkeys(names, ""))
    for path in (work, work / names[-1]):
        caplog.clear()
        suggest_assignment(path, "heads")
        assert ("add --assignment surgery" in caplog.text) == noted
