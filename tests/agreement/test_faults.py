"""Put back a fault that the engine once had, and require the properties to find it."""

import dataclasses
import itertools
import signal

import pytest
from hypothesis import given, seed, settings

from headcheck.engine import validation
from headcheck.engine.caching.stamps import Stamps
from headcheck.engine.local import LocalExecutor
from headcheck.engine.model import SESSION_END
from headcheck.engine.validity import Validation

from .projects import SLOW, histories
from .properties import agrees_with_pytest, cache_changes_nothing

pytestmark = pytest.mark.full


def cache_overlooks(*starts):
    def put_back(patch):
        stamp = Stamps._stamp
        patch.setattr(Stamps, "_stamp", lambda self, name: name.startswith(starts) or stamp(self, name))

    return put_back


def around_each_run(patch, before=lambda job: job, after=lambda record: record.outcomes):
    run = LocalExecutor.run

    def changed(executor, job):
        record = run(executor, before(job))
        record.outcomes = after(record)
        return record

    patch.setattr(LocalExecutor, "run", changed)


def skipped_tests_never_run(patch):
    patch.setattr(Validation, "excluded", property(lambda self: frozenset(self.dropped)))


def the_exit_status_is_ignored(patch):
    around_each_run(patch, after=lambda record: [o for o in record.outcomes if o.id != SESSION_END])


def subprocesses_keep_their_environment(patch):
    undo = b"from subprocess import Popen\nPopen.__init__ = Popen.__init__.__wrapped__"

    def with_plugin(job):
        files, options = {**job.suite.files, "undo.py": undo}, (*job.suite.options, "-pundo")
        return dataclasses.replace(job, suite=dataclasses.replace(job.suite, files=files, options=options))

    around_each_run(patch, before=with_plugin)


def a_test_is_known_by_its_text(patch):
    surveys = itertools.count()

    def hasten(job):
        if job.plan.probes == "statements" and next(surveys) == 30:  # the deadline need not be waited for
            signal.raise_signal(signal.SIGALRM)
        return job

    around_each_run(patch, hasten, lambda r: [dataclasses.replace(o, id=r.name(o.id)) for o in r.outcomes])
    patch.setattr(Validation, "place", lambda self, test: test)
    patch.setattr(validation, "MAX_SURVEYS", 10**9)


WRONG, STALE, ENDLESS = "differs from plain pytest", "differs from a fresh one", "did not end"


@pytest.mark.parametrize(
    ("habit", "put_back", "finding"),
    [
        ("glob", cache_overlooks("content:."), STALE),
        ("variable", cache_overlooks("variable:"), STALE),
        ("outside-database", cache_overlooks("content:/"), STALE),
        ("read-by-subprocess", cache_overlooks("unseen:"), STALE),
        ("skip-lifted", skipped_tests_never_run, WRONG),
        ("finish-hook", the_exit_status_is_ignored, WRONG),
        ("subprocess-editable", subprocesses_keep_their_environment, WRONG),
        ("fails-already", a_test_is_known_by_its_text, ENDLESS),
    ],
)
def test_a_fault_that_is_put_back_is_found(lab, monkeypatch, habit, put_back, finding):
    put_back(monkeypatch)
    found = []

    @seed(0)
    @settings(SLOW, max_examples=20)
    @given(histories((habit, "plain"), most=2))
    def search(history):
        try:
            if not found:
                agrees_with_pytest(lab, history[0])
                cache_changes_nothing(lab, history[1])
        except AssertionError as error:
            found.append(str(error))

    search()
    assert found and finding in found[0]
