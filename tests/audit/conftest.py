import contextlib
import io
import json
import sys
from pathlib import Path

import jsonschema
import pytest

import headcheck
from headcheck.auditing import isolation
from headcheck.auditing.catalog import declarations
from headcheck.auditing.report import run_audit
from headcheck.support.schema import schema

sys.path.insert(0, str(Path(__file__).parent))  # for zoo, runs and the other subjects
sys.path.insert(0, str(Path(__file__).parents[2] / "bench" / "training"))  # for setups


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Away from this project's own pyproject.toml."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """A process of its own takes seconds to import torch. A test of the workspace overrides this."""
    monkeypatch.setattr(isolation, "audit_in_workspace", run_audit)


@pytest.fixture
def audit():
    """A short audit whose report is held to the schema."""

    def run(*arguments, **options):
        report = headcheck.audit(*arguments, **{"examples": 2} | options)
        jsonschema.validate(json.loads(json.dumps(report.to_dict(), allow_nan=False)), schema("audit"))
        declared = {(one.name, fault) for one in declarations() for fault in one.faults}
        for entry in report.findings + report.warnings + report.remarks:
            assert (entry["check"], entry["fault"]) in declared
        return report

    return run


@pytest.fixture
def reproduces():
    """Whether a finding's script fails as the audit said: on this model or factory, or on what it loads."""

    def run(entry, model=None):
        assert "headcheck" not in entry["script"].replace(str(Path(__file__).parents[2]), "")
        names = {"__name__": "script"}
        exec(entry["script"], names)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                names["reproduce"](names["load"]() if model is None else model)
        except AssertionError as error:
            return str(error) == entry["fault"]
        except Exception as error:
            if not (entry["measure"]["raised"] or "").startswith(type(error).__name__):
                raise
            return True
        return False

    return run
