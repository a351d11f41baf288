"""The engine, tested as it tests others: on generated projects, with plain pytest as the oracle."""

from hypothesis import HealthCheck, Phase, given, seed, settings

from .projects import Piece, Project, histories
from .properties import agrees_with_pytest, cache_changes_nothing, division_changes_nothing

SLOW = settings(
    database=None, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
EVERYDAY = ("plain", "session-fixture", "clock-in-id", "lru-cache", "unittest", "helper-module", "database")


@seed(0)
@settings(SLOW, max_examples=3)
@given(histories(EVERYDAY, most=2))
def test_verdicts_are_pytests_and_a_cached_run_equals_a_fresh_one(lab, history):
    project, edited = history
    agrees_with_pytest(lab, project)
    cache_changes_nothing(lab, edited)


def test_jobs_and_shards_change_nothing(lab):
    report = agrees_with_pytest(lab, Project((Piece("uuid-in-id"), Piece("memo", 1, strong=False))))
    for way in ("jobs", "shards"):
        division_changes_nothing(lab, report, way)
