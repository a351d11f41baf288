"""From a child's lines to a record."""

import json
import os

import pytest

from headcheck.engine.events import NO_SPACE_EXIT, Ending, Transcript, describe_exit
from headcheck.engine.model import DisallowedImport, Outcome, Record
from headcheck.support.errors import HarnessError

DONE = {"event": "done", "dependencies": [1]}


def begin(name):
    return {"event": "begin", "id": name}


def outcome(name, status="passed", **fields):
    return {"event": "outcome", "id": name, "status": status} | fields


def fed(*events, chunk=70):
    transcript = Transcript("key")
    data = b"".join(e if isinstance(e, bytes) else b"key %s\n" % json.dumps(e).encode() for e in events)
    for start in range(0, len(data), chunk):
        transcript.feed(data[start : start + chunk])
    return transcript


def closed(*events):
    return fed(*events).close(Ending("timeout", "hung"), 2.0)


def test_a_whole_run():
    collected = {"event": "collected", "ids": [1, 2, 3], "reach": ["4"], "seconds": "0.5"}
    fields = {"reason": 5, "error": 6, "assertion": 1, "seconds": 7, "reach": ["8"], "traits": [9]}
    events = [begin(1), collected, outcome(1), begin(2), outcome(2, "failed", details={"a": 1}, **fields)]
    failed = Outcome("2", "failed", "5", "6", True, 7.0, frozenset({8}), frozenset({"9"}), {"a": "1"})
    outcomes = [Outcome("1", "passed"), failed, Outcome("3", "skipped")]
    expected = Record(["1", "2", "3"], outcomes, True, None, None, frozenset({4}), 0.5, ["1"])
    assert closed(*events, outcome(3, "skipped"), DONE) == expected
    assert (fed(*events).steps, fed(*events).running) == (2, "2")


@pytest.mark.parametrize(
    "line",
    [
        b"other " + json.dumps(outcome("x")).encode() + b"\n",
        json.dumps(outcome("x")).encode() + b"\n",
        b"key {\n",
        b"key []\n",
        outcome("x", "timeout"),
        outcome("x", details=[]),
        {"event": "fatal", "reason": "forged"},
        {"event": "unimportable", "reason": "forged"},
    ],
)
def test_a_forged_or_broken_line_is_passed_over(line):
    expected = Record(outcomes=[Outcome("a", "passed")], finished=True, dependencies=["1"])
    assert fed(begin("a"), line, outcome("a"), DONE, chunk=10_000).record == expected


def test_what_was_running_takes_the_blame_whatever_it_claimed():
    events = [begin("a"), outcome("a"), begin("b"), outcome("b")]
    assert closed(*events).outcomes == [Outcome("a", "passed"), Outcome("b", "timeout", "hung", seconds=2.0)]
    for reason, said in (("", "ended the pytest session"), ("bye", "ended the pytest session: bye")):
        assert closed(*events, {"event": "abandoned", "reason": reason}).failure.reason == said


def test_the_first_violation_stands():
    events = [{"event": "violation", "reason": reason} for reason in (1, 2)]
    assert closed(begin("a"), *events, DONE).violation == "1"


@pytest.mark.parametrize(
    ("events", "why"), [([], "importing it hung"), ([{"event": "unimportable", "reason": 1}], "1")]
)
def test_a_failed_import_is_told_from_a_failed_test(events, why):
    record = closed(begin("(import)"), *events)
    assert record.unimportable == why and record.outcomes == [Outcome("(suite)", "crashed", why)]


def test_a_run_that_never_began_is_our_failure():
    with pytest.raises(HarnessError, match="hung"):
        closed()
    with pytest.raises(HarnessError, match="no room"):
        fed({"event": "fatal", "reason": "no room"})


def test_exits_are_described():
    assert describe_exit(0) == "ended the process with exit code 0"
    assert describe_exit(-9).startswith("crashed the process (Killed")


def test_a_signal_without_a_name_is_given_by_number(monkeypatch):
    monkeypatch.setattr("signal.strsignal", lambda number: None)
    assert describe_exit(-40) == "crashed the process (signal 40)"


def test_late_imports_are_kept_in_order():
    events = ({"event": "import", "name": name} for name in ("torch.b", 1))
    assert fed(*events).record.late_imports == ["torch.b", "1"]


def test_names_attachments_and_late_reach_are_kept():
    collected = {"event": "collected", "ids": [], "names": {"a": 1}, "reach": [1], "seconds": 0}
    sent = [{"event": "attach", "text": 2}, begin("a"), {"event": "attach", "text": 3}]
    record = closed(*sent, collected, DONE | {"reach": ["4"]})
    assert (record.names, record.import_reach) == ({"a": "1"}, {1, 4})
    assert record.attachments == [("(suite)", "2"), ("a", "3")]


@pytest.mark.parametrize(
    ("only_imports", "stands"), [([True], 0), ([True, True], 0), ([True, False], 1), ([False, True], 0)]
)
def test_a_reach_for_the_answers_outranks_a_disallowed_import(only_imports, stands):
    events = [
        {"event": "violation", "reason": at, "disallowed_import": mild}
        for at, mild in enumerate(only_imports)
    ]
    violation = closed(begin("a"), *events, DONE).violation
    assert (violation, isinstance(violation, DisallowedImport)) == (str(stands), only_imports[stands])


def test_a_full_disk_is_recorded():
    assert closed(begin("a"), {"event": "no-space"}).out_of_space
    assert NO_SPACE_EXIT == os.EX_IOERR


def test_a_run_can_decline_only_before_any_test_has_begun():
    assert closed({"event": "declined"}) == Record(declined=True)
    assert not closed(begin("a"), {"event": "declined"}).declined


def test_an_outcome_has_its_deadline_and_its_draws():
    timed, plain = closed(begin("a"), outcome("a", timed=1, draws=[7]), outcome("b"), DONE).outcomes
    assert (timed.timed, timed.draws, plain.timed, plain.draws) == (True, {"7"}, False, frozenset())


def test_a_batch_s_outcomes_are_divided_and_a_redraw_does_not_hide_a_later_crash():
    events = [{"event": "swap"}, begin("a"), outcome("a", "failed"), {"event": "redraw"}, {"event": "swap"}]
    record = closed(*events, begin("b"))
    assert record.swaps == [0, 1] and [found.id for found in record.outcomes] == ["a", "b"]


def test_a_parent_says_what_keeps_it_from_waiting():
    assert fed({"event": "obstacle", "reason": 1}).record == Record(obstacle="1")


def test_only_the_test_that_is_running_can_be_stuck():
    stuck = {"event": "stuck"}
    found = [fed(*events).is_stuck for events in ([], [begin("a"), stuck], [begin("a"), stuck, begin("b")])]
    assert found == [False, True, False]


def test_a_redraw_has_its_own_time_and_can_only_mark_the_outcome():
    events = [begin("a"), outcome("z"), outcome("y"), outcome("a", "failed"), *[{"event": "redraw"}] * 2]
    assert fed(*events).steps == 3 and closed(*events).outcomes[2:] == [Outcome("a", "failed")]
    assert [found.by_chance for found in closed(*events, {"event": "by-chance"}).outcomes] == [
        False,
        False,
        True,
    ]
    assert closed(*events, {"event": "by-chance"}).outcomes[2] == Outcome("a", "failed", by_chance=True)


def test_a_process_that_ends_under_a_plugin_s_timer_may_have_missed_a_deadline():
    def timed(*events, limit=None):
        return fed(begin("a"), *events).close(Ending("crashed", "", limit), 0).failure.timed

    assert (timed(), timed({"event": "timed"}), timed({"event": "timed"}, limit="time")) == (
        False,
        True,
        False,
    )


def test_a_limit_is_the_reason_whatever_the_run_said():
    full, abandoned = Ending("crashed", "full", "disk"), {"event": "abandoned", "reason": "why"}
    stopped = Outcome("a", "crashed", "full", limit="disk")
    assert fed(begin("a"), abandoned).close(full, 0).outcomes == [stopped]
    events = [begin("a"), outcome("z"), outcome("a", "failed"), DONE]
    assert fed(*events).close(full, 0).outcomes == [Outcome("z", "passed"), stopped]
    assert closed(*events).failure == Outcome("a", "failed")
    assert fed(begin("a"), outcome("a"), DONE).close(full, 0).failure is None


def test_a_test_that_ends_the_session_tells_its_own_time():
    assert closed(begin("a"), {"event": "abandoned", "reason": "", "seconds": 0.5}).failure.seconds == 0.5
    assert closed(begin("a"), {"event": "abandoned", "reason": ""}).failure.seconds == 2
