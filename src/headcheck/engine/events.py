"""Turn the lines that a child writes into a Record. The child may be hostile, so no line is trusted."""

import dataclasses
import json
import signal
from typing import Any, NamedTuple

from headcheck.engine.model import SESSION, DisallowedImport, Limit, Outcome, Record, Status
from headcheck.support.errors import HarnessError

ENTRY = "(import)"  # what is running while the entry module is imported
NO_SPACE_EXIT = 74  # the exit code of a run that cannot write its events, for want of disk space
_REPORTED: dict[str, Status] = {"passed": "passed", "skipped": "skipped", "failed": "failed"}


class Ending(NamedTuple):
    """What is to be said of the test that was running when a process ended."""

    status: Status
    reason: str
    limit: Limit | None = None


def describe_exit(code: int) -> str:
    """How a process ended, as the rest of a sentence about a test."""
    if code >= 0:
        return f"ended the process with exit code {code}"
    return f"crashed the process ({signal.strsignal(-code) or f'signal {-code}'})"


class Transcript:
    """Builds a record from event lines as they arrive. Only lines that begin with the token count."""

    def __init__(self, token: str) -> None:
        self.record = Record()
        self.running: str | None = None  # None until our own start-up is over
        self.steps = 0  # how often `running` has been set
        self.is_stuck = False  # what is running is in a loop that comes no closer to its end
        self._is_timed = False  # a plugin ends the process at a deadline
        self._is_redrawing = False
        self._prefix = token.encode() + b" "
        self._unread = b""
        self._abandoned: str | None = None
        self._seconds = 0.0  # of a test that ended the session, by its own clock

    def feed(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if line.startswith(self._prefix):
                try:
                    self._apply(json.loads(line.removeprefix(self._prefix)))
                except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                    continue

    def _apply(self, event: dict[str, Any]) -> None:
        record = self.record
        match event["event"]:
            case "fatal" if self.running is None:
                raise HarnessError(f"a run could not be set up: {event['reason']}")
            case "begin":
                self.running = str(event["id"])
                self.steps += 1
                self.is_stuck = self._is_redrawing = False
            case "swap":
                record.swaps.append(len(record.outcomes))
            case "stuck":
                self.is_stuck = True
            case "timed":
                self._is_timed = True
            case "redraw":  # of a test that has had its outcome
                self._is_redrawing = True
                self.steps += 1
            case "by-chance":
                record.outcomes[-1] = dataclasses.replace(record.outcomes[-1], by_chance=True)
            case "collected":
                record.collected = [str(test) for test in event["ids"]]
                record.names = {str(test): str(name) for test, name in event.get("names", {}).items()}
                record.import_reach = frozenset(map(int, event["reach"]))
                record.import_seconds = float(event["seconds"])
            case "outcome":
                record.outcomes.append(
                    Outcome(
                        str(event["id"]),
                        _REPORTED[event["status"]],
                        str(event.get("reason", "")),
                        str(event.get("error", "")),
                        bool(event.get("assertion")),
                        float(event.get("seconds", 0)),
                        frozenset(map(int, event.get("reach", ()))),
                        frozenset(map(str, event.get("traits", ()))),
                        {str(key): str(value) for key, value in event.get("details", {}).items()},
                        timed=bool(event.get("timed")),
                        draws=frozenset(map(str, event.get("draws", ()))),
                    )
                )
            case "import":
                record.late_imports.append(str(event["name"]))
            case "attach":
                record.attachments.append((self.running or SESSION, str(event["text"])))
            case "unimportable" if self.running == ENTRY:
                record.unimportable = str(event["reason"])
            case "violation":
                kind = DisallowedImport if event.get("disallowed_import") else str
                if not record.violation or (kind is str and isinstance(record.violation, DisallowedImport)):
                    record.violation = kind(event["reason"])
            case "obstacle":
                record.obstacle = str(event["reason"])
            case "no-space":
                record.out_of_space = True
            case "declined" if self.running is None:
                record.declined = True
            case "abandoned":
                self._seconds = float(event.get("seconds", 0))
                self._abandoned = "ended the pytest session" + (
                    f": {event['reason']}" if event["reason"] else ""
                )
            case "done":
                record.finished = True
                record.import_reach |= frozenset(map(int, event.get("reach", ())))
                record.dependencies = [str(each) for each in event["dependencies"]]

    def close(self, ending: Ending, seconds: float) -> Record:
        """The record, once the process has ended. What was running when it did takes the blame."""
        record, (status, reason, limit) = self.record, ending
        if record.declined or self._is_redrawing:
            return record
        if self.running is None:
            raise HarnessError(f"a run could not be set up: it {reason}")
        if self.running == ENTRY:
            record.unimportable = record.unimportable or f"importing it {reason}"
            record.outcomes = [Outcome(SESSION, "crashed", record.unimportable)]
        elif not record.finished:
            reason = reason if limit else self._abandoned or reason
            record.outcomes = [outcome for outcome in record.outcomes if outcome.id != self.running]
            timed = self._is_timed and not limit
            record.outcomes.append(
                Outcome(
                    self.running, status, reason, seconds=self._seconds or seconds, limit=limit, timed=timed
                )
            )
        elif limit and (failure := record.failure):  # it failed by itself, as on a disk that it had filled
            record.outcomes[record.outcomes.index(failure)] = Outcome(failure.id, status, reason, limit=limit)
        return record
