"""What holds of every declared check and fault."""

import builtins
import inspect
import runpy
import subprocess
import symtable
import sys
from pathlib import Path

import pytest
import runs
import zoo
from planted import PLANTED

import headcheck
from headcheck.auditing import catalog, check
from headcheck.auditing.script import standalone
from headcheck.auditing.standalone.redirecting import files_kept
from headcheck.auditing.subjects.model import Model
from headcheck.auditing.subjects.run import Run
from headcheck.auditing.subjects.scripts import Script

ROOT = Path(__file__).parents[2]
ONE_FOR_EACH_FAULT = {one.fault: name for name, one in reversed(PLANTED.items())}
ONE_FOR_EACH_CHECK = {one.check: name for name, one in reversed(PLANTED.items())}
# These fork two processes or train many times over. One fault of each check still runs by default.
SLOW = {name for name, one in PLANTED.items() if one.check in ("ranks", "resume")}
SLOW |= {name for name in PLANTED if name.startswith("run-script-")}  # test_scripts.py names these
SLOW -= set(ONE_FOR_EACH_CHECK.values())


def cases(quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in PLANTED]


def entries(report, name):
    return [entry for entry in report.findings + report.warnings + report.remarks if entry["check"] == name]


def test_every_fault_has_a_planted_example():
    assert set(ONE_FOR_EACH_FAULT) == {fault for one in catalog.declarations() for fault in one.faults}


@pytest.mark.parametrize("name", cases({*ONE_FOR_EACH_FAULT.values()} - SLOW))
def test_a_planted_fault_is_named_and_its_script_reproduces_it(name, audit, reproduces):
    planted, keywords = PLANTED[name], PLANTED[name].build()
    report = audit(**keywords, only=planted.check)
    found = entries(report, planted.check)
    assert planted.fault in [entry["fault"] for entry in found], str(report)
    if name in zoo.FAULTY:
        assert {entry["fault"] for entry in report.findings} == {planted.fault}
    subject = None if isinstance(keywords["model"], str) else keywords["model"]
    if (
        not name.startswith("run-") or name in ONE_FOR_EACH_CHECK.values()
    ):  # a run's script is its whole check
        assert all(reproduces(entry, subject) for entry in found)


@pytest.mark.parametrize("name", cases(["rnn-reads-padding", "nan-from-mean", "margin-broadcast"]))
def test_only_gives_the_result_of_the_full_audit(name, audit):
    def result(report, name):
        skipped = [entry for entry in report.skipped if entry["check"] == name]
        found = [
            (entry["fault"], entry["message"], entry in report.findings) for entry in entries(report, name)
        ]
        return skipped or found or [entry for entry in report.checks if entry["check"] == name]

    keywords = PLANTED[name].build() | {"examples": 1}
    whole = audit(**keywords)
    for each in [entry["check"] for entry in whole.checks]:
        assert result(audit(**keywords, only=each), each) == result(whole, each)


def test_company_alone_does_not_blame_padding_for_a_leak_between_documents(audit):
    report = audit(runs.leaking, only="company")
    assert not report.findings and "already see each other" in report.unchecked[0]
    assert "found documents-attend-across" in report.notes[0]


def test_the_catalog_read_from_the_source_is_what_is_declared():
    check.checks_of(Model)
    declared = [
        (
            one.name,
            [kind.__name__ for kind in one.on],
            inspect.getdoc(one.function).splitlines()[0],
            [fault.name for fault in one.faults],
        )
        for one in check.CHECKS
    ]
    assert sorted(catalog.declarations()) == sorted(declared)
    assert {need for one in check.CHECKS for need in one.needs} <= set(catalog.check_names())
    pairs = [(one.name, kind) for one in check.CHECKS for kind in one.on]
    assert len(pairs) == len(set(pairs))


def test_the_manual_and_the_schema_list_what_is_declared():
    for path, text in runpy.run_path(str(ROOT / "tools" / "audit_lists.py"))["updated"]().items():
        assert path.read_text("utf-8") == text, "run tools/audit_lists.py"


def test_the_lists_need_no_torch():
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['updated'](); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, ROOT / "tools" / "audit_lists.py"]).returncode == 0


def globals_read(scope):
    own = {one.get_name() for one in scope.get_symbols() if one.is_global() and one.is_referenced()}
    return own.union(*map(globals_read, scope.get_children()))


def test_every_check_of_a_run_can_be_cut_out_whole():
    checks = [*check.checks_of(Run).values(), *check.checks_of(Script).values()]
    for function in [files_kept, *(one.function for one in checks if Model not in one.on)]:
        exec(text := standalone("", "", [function]), names := {"__name__": "script"})
        assert "headcheck" not in text
        assert globals_read(symtable.symtable(text, "script", "exec")) <= {*names, *vars(builtins)}


def test_a_new_check_is_one_function_and_sees_only_what_it_needs(monkeypatch):
    monkeypatch.setattr(check, "CHECKS", list(check.checks_of(Model).values()))

    @check.check("mine", on=Model, needs=["pooling"])
    def mine(s):
        return f"{s.earlier['pooling'].facts['pool']} after {', '.join(s.earlier)}"

    report = headcheck.audit(zoo.Classifier(), zoo.tokenizer, examples=1)
    assert report.checks[-1]["detail"] == "mean after determinism, outputs, pad-id, pooling"
