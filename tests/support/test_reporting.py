import io
import json
import sys
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from headcheck.support import progress
from headcheck.support.errors import UsageError
from headcheck.support.reporting import Report, blocks

HOSTILE = "<script>[bold]*x*|\x1b[2J\n::error::y\n  ::add-mask::z ##[error]w ```"


class Sample(Report):
    def blocks(self):
        text = self["text"]
        yield from (blocks.Heading(text), blocks.Paragraph(["a ", blocks.Span(text, "bad")], 2), blocks.Gap())
        yield from (blocks.Table([text], [[text]]), blocks.Code(text), blocks.Conclusion(bool(self), text))
        yield blocks.Folded(text, [blocks.Paragraph("folded")])

    def cases(self):
        return [blocks.Case("s", self["text"], status, self["text"]) for status in ("passed", "failure")]


REPORT = Sample({"format": "headcheck.sample", "passed": False, "text": HOSTILE})


def test_a_report_is_its_json(tmp_path):
    assert not REPORT and REPORT.text == REPORT["text"] == HOSTILE
    REPORT.write(tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text()) == REPORT.to_dict() == dict(REPORT)
    with pytest.raises(UsageError, match="pdf"):
        REPORT.render("pdf")


def test_users_text_stays_text_in_every_format():
    text, html, markdown, junit = (REPORT.render(name) for name in ("text", "html", "markdown", "junit"))
    assert not any("\x1b" in shown for shown in (text, html, markdown, junit))
    assert not any(line.lstrip().startswith("::") or "##[" in line for line in text.splitlines())
    assert "[bold]" in text and "folded" not in text
    assert "<script>" not in html and html.count("&lt;script&gt;") == 7 and "folded" in html
    assert markdown.count("<script>") == 1 and "````\n<script>" in markdown
    root = ElementTree.fromstring(junit)
    assert (root.get("tests"), root.get("failures")) == ("2", "1")


def test_a_log_hears_from_a_slow_stage_until_it_is_cleared(capsys, monkeypatch):
    monkeypatch.setattr(progress, "PIPE_SECONDS", 0.01)
    shown, heard = progress.StderrProgress(), ""
    shown.stage("Waiting", 3)
    shown.step()
    for _ in range(2000):
        if "Waiting 1/3" in (heard := heard + capsys.readouterr().err):
            break
        time.sleep(0.01)
    shown.clear()
    assert heard.startswith("Waiting\n") and "Waiting 1/3" in heard


def test_durations():
    assert list(map(progress.duration, (0.2, 99, 150, 9000))) == ["1 s", "99 s", "2 min", "2.5 h"]


def test_a_long_stage_tells_the_time_left(capsys, monkeypatch):
    shown, clock = progress.StderrProgress(), SimpleNamespace(monotonic=lambda: 1000.0)
    monkeypatch.setattr(progress, "time", clock)
    shown.stage("Running", 100)
    for done in range(1, 101):
        clock.monotonic = lambda done=done: 1000.0 + 3 * done
        shown.step()
    shown.clear()
    lines = capsys.readouterr().err.splitlines()
    assert lines[1:3] == ["Running 10/100", "Running 20/100, 4 min left at this pace"]
    assert lines[-2:] == ["Running 90/100, 30 s left at this pace", "Running 100/100"]


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    shown = progress.StderrProgress()
    shown.stage("[red]Grading", 4)
    shown.step()
    shown.clear()
    assert "[red]Grading" in screen.getvalue() and "1/4" in screen.getvalue()
