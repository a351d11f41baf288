"""headcheck compare, from its flags to its files."""

import base64
import json
import re
import sys

import jsonschema
import pytest

from headcheck.cli import main
from headcheck.recipes.comparing import tables
from headcheck.support.schema import schema


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_too_short_to_learn_fails_and_still_writes_its_reports(tmp_path, capsys):
    assert main(["compare", "--seeds", "1", "--steps", "1", "--context", "8", "--json", "a/b.json"]) == 1
    report = json.loads((tmp_path / "a/b.json").read_text(encoding="utf-8"))
    jsonschema.validate(report, schema("compare"))
    assert not report["passed"]

    printed, page = (
        capsys.readouterr().out,
        (tmp_path / "comparison/compare.html").read_text(encoding="utf-8"),
    )
    for text in (printed, page):
        assert "linear has not learned" in text
        assert f"{report['results']['regression']['bar']['rmse']['mean']:.3f}" in text
    assert "Read weights are no causal explanation" in page
    links = re.findall(r'(?:src|href)="([^,"]*),?([^"]*)"', page)
    assert [(kind, base64.b64decode(data)[1:4]) for kind, data in links] == [
        ("data:image/png;base64", b"PNG")
    ] * 5
    for name in tables.TABLES:
        assert all(set(column) != {"-"} for column in zip(*tables.rows(report, name), strict=True)), name
        assert tables.rows(report, name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "notes.py"], "compare.html: cannot be written"),
        (["--json", "notes.py/report.json"], "report.json: cannot be written"),
        (["--json", "notes.py"], "a file that it may replace"),
        (["--json", "."], "a file that it may replace"),
        (["--json", "comparison"], "a name of its own"),
        (["--json", "comparison/compare.html"], "a name of its own"),
        ([], "`plots` extra"),
    ],
)
def test_what_cannot_end_in_a_report_is_refused_before_training(
    flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (tmp_path / "notes.py").write_text("kept")
    assert main(["compare", *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("flag", ["--seeds=0", "--steps=1.5", "--classes=161", "--buckets=5001", "--seed=-1"])
def test_a_size_past_its_limit_is_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", flag])
    assert "is not a whole number from" in capsys.readouterr().err


@pytest.mark.full
def test_with_the_default_budget_every_head_learns_and_two_follow_the_noise(tmp_path):
    assert main(["compare", "--seeds", "1", "--seed", "11"]) == 0
    results = json.loads((tmp_path / "comparison/compare.json").read_text(encoding="utf-8"))["results"]
    for head in ("multi-head", "single-head", "linear"):
        assert results["classification"][head]["accuracy"]["mean"] > 0.7
    noise = {
        head: {key: figure["mean"] for key, figure in row.items()} for head, row in results["noise"].items()
    }
    assert noise["scalar"]["coverage_high"] < 0.82
    for head in ("bar", "quantile"):
        assert noise[head]["coverage_high"] == pytest.approx(0.9, abs=0.05)
        assert noise[head]["width_high"] > 3 * noise[head]["width_low"]
