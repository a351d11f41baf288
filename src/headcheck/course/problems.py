"""Why a whole suite or a whole implementation earns nothing."""

from enum import StrEnum

from headcheck.engine.model import DisallowedImport


class ProblemKind(StrEnum):
    """The kind of a result's `problem`. The values are those of `problem_kind` in reports."""

    VIOLATION = "violation"  # it reached for the answers, or tampered with the checks
    IMPORT_NOT_ALLOWED = "import-not-allowed"
    UNIMPORTABLE = "unimportable"
    NOT_COLLECTED = "not-collected"
    NO_TESTS = "no-tests"
    HANDED_BACK = "handed-back"  # every test is the course's own
    NO_VALID_TEST = "no-valid-test"
    NO_ASSERTION = "no-assertion"


def kind_of_violation(violation: str) -> ProblemKind:
    """The kind of problem that a run's violation is."""
    return (
        ProblemKind.IMPORT_NOT_ALLOWED if isinstance(violation, DisallowedImport) else ProblemKind.VIOLATION
    )
