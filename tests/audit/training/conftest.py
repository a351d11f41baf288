import contextlib
import io
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[3] / "bench" / "training"))  # for setups


@pytest.fixture
def faults(audit):
    """The faults that one check finds in a run. The check must have been made."""

    def run(target, check, kind="findings"):
        report = audit(target, only=[check])
        assert [entry for entry in report["skipped"] if entry["check"] == check] == []
        return [entry["fault"] for entry in report[kind]]

    return run


@pytest.fixture
def fails_on():
    """Whether a finding's script, given this factory, ends in the assertion that names its fault."""

    def run(entry, make):
        assert "headcheck" not in entry["script"].replace(str(Path(__file__).parents[3]), "")
        names = {"__name__": "script"}
        exec(entry["script"], names)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                names["reproduce"](make)
        except AssertionError as error:
            return str(error) == entry["fault"]
        return False

    return run
