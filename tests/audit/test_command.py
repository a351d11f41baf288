"""The command: exit codes, required checks, waivers and every report format."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import zoo
from markdown_it import MarkdownIt

from headcheck.cli import main
from headcheck.gate.settings import read_config

POOLS = """
import torch
def bad(h, mask): return h.mean(1)
def first(h, mask): return h[:, 0]
def noisy(h, mask): return h[:, 0] + torch.rand(1)
def shouts(h, mask):
    if not mask.all(): raise ValueError("<script>|\\x1b[2J\\x00```")
    return h[:, 0]
"""


@pytest.fixture
def run(capsys):
    Path("pools.py").write_text(POOLS, encoding="utf-16", newline="\r\n")

    def command(name, *flags):
        code = main(["audit", f"pools.py:{name}", "--pooling", "--examples", "2", *flags])
        return code, "".join(capsys.readouterr())

    return command


def test_a_fault_is_reported_in_every_format_and_its_script_runs_without_headcheck(run):
    code, out = run("bad", "--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--scripts", "repro")
    assert code == 1
    assert all(
        words in out for words in ("padding-in-mean", "times the float32 noise", "likely cause", "usual fix")
    )
    report, suite = json.loads(Path("r.json").read_text()), ElementTree.parse("r.xml").getroot()
    assert report["findings"][0]["counterexample"]["mask"] == [[1, 0]]
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == [
        str(len(report["checks"])),
        "1",
        str(len(report["skipped"])),
    ]
    assert "| padding | failed | padding-in-mean |" in Path("r.md").read_text()
    code = (
        "import runpy, sys; sys.modules['headcheck'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "repro/repro_padding_padding_in_mean.py"], capture_output=True, text=True
    )
    assert done.stderr.strip().endswith("AssertionError: padding-in-mean")


def test_a_models_text_stays_text(run):
    _, out = run("shouts", "--junit", "r.xml", "--markdown", "r.md", "--html", "r.html")
    assert "&lt;script&gt;" in (page := Path("r.html").read_text()) and "<script>" not in page
    assert "\x1b" not in out
    assert "<script>" in ElementTree.parse("r.xml").find(".//failure").text
    assert "<script>" not in MarkdownIt().render(Path("r.md").read_text())


def test_a_required_check_may_neither_warn_nor_be_skipped(run):
    assert run("first", "--require", "padding")[0] == 0
    assert run("first", "--require", "padding-other-side")[0] == 1
    code, out = run("first", "--require", "merge", "--junit", "r.xml")
    assert code == 1 and "required, but skipped: merge" in out
    assert ElementTree.parse("r.xml").getroot().get("failures") == "1"


@pytest.mark.parametrize(
    ("table", "code", "said"),
    [
        ('waivers = [{check = "padding", reason = "never padded"}]', 0, "never padded"),
        ('waivers.padding = "never padded"', 0, "1 waived"),
        ('waivers = [{fault = "padding-in-mean", model = "pools.py:*", reason = "r"}]', 0, "2 waived"),
        ('waivers = [{check = "padding", model = "other", reason = "r"}]', 1, "FAILED"),
        ('waivers = [{check = "pooling", reason = "r"}]', 1, "matched no finding"),
        ('waivers.padding = "r"\nrequire = ["merge"]', 1, "required, but skipped"),
        ('waivers = [{check = "padding"}]', 2, "needs a reason"),
        ('waivers.paddin = "r"', 2, "did you mean padding?"),
        ('waivers = [{reason = "r"}]', 2, "names a check or a fault"),
        ('waivers.padding = " "', 2, "must be a reason"),
        ('waivers = [{fault = "nothing", reason = "r"}]', 2, "there is no fault 'nothing'"),
        ("require = 3", 2, "must be a list of checks"),
        ("waive = []", 2, "no setting 'waive': did you mean waivers?"),
    ],
)
def test_waivers(table, code, said, run):
    Path("pyproject.toml").write_text(
        f"[tool.headcheck]\nrepeats = 3\n[tool.headcheck.audit]\n{table}\n", "utf-8-sig"
    )
    got, out = run("bad")
    assert got == code and said in out
    assert read_config(Path()).repeats == 3


def test_an_audit_that_could_check_nothing_does_not_pass(run):
    Path("pyproject.toml").write_text('[tool.headcheck.audit.waivers]\ndeterminism = "meant"\n')
    code, out = run("noisy", "--junit", "r.xml")
    assert code == 1 and "nothing could be checked" in out
    assert ElementTree.parse("r.xml").getroot().get("failures") == "1"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./nowhere"], "no such folder"),
        (["."], "no config.json"),
        (["gone.py:model"], "gone.py: No such file"),
        ([zoo.__file__], "To audit an object in it, name that"),
        ([".", "--", "--epochs", "1"], "are for a script"),
        ([f"{zoo.__file__}:absent"], "no attribute 'absent'"),
        ([f"{zoo.__file__}:WORDS"], "not a module or a function"),
        ([f"{zoo.__file__}:states"], "cannot be run on a batch"),
        ([".", "--device", "abacus"], "--device abacus"),
        ([".", "--require", "nothing"], "there is no check"),
        ([".", "--json", "model.py"], "may replace"),
    ],
)
def test_bad_usage_exits_2_with_its_cause(arguments, cause, capsys):
    assert main(["audit", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_the_checks_that_ran_are_printed_and_the_others_folded(audit):
    table, _, rest = str(audit(zoo.Classifier(), zoo.tokenizer, require="combine")).partition(
        "Not applicable: "
    )
    assert "skipped" in next(line for line in table.splitlines() if "combine" in line)
    assert table.count("skipped") == 1 and "sgd-step" in table
    folded, _, rest = rest.partition(".")
    assert {"causality", "merge", "preference"} <= set(folded.replace(",", " ").split())
    assert "fresh-head: it needs --data" in rest.partition("Not checked")[2]
