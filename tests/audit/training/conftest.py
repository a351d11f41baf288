import pytest


@pytest.fixture
def faults(audit):
    """The faults that one check finds in a run. The check must have been made."""

    def run(target, check, kind="findings"):
        report = audit(target, only=[check])
        assert [entry for entry in report["skipped"] if entry["check"] == check] == []
        return [entry["fault"] for entry in report[kind]]

    return run
