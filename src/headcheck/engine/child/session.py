"""The pytest plugin of a run: it carries out the plan and reports each outcome as it happens."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from headcheck.engine.caching.dependencies import Kind
from headcheck.engine.child import compared, hypothesis_internals, reasons
from headcheck.engine.child.draws import Drawn, Draws, SharedState
from headcheck.engine.child.emitting import Emit
from headcheck.engine.child.seeding import Generators
from headcheck.engine.child.stopwatch import Stopwatch
from headcheck.engine.child.tracing import Tracer
from headcheck.engine.model import SESSION, SESSION_END, SOLUTION, Plan, Swap, is_within
from headcheck.engine.workspace import Workspace

__all__ = ["Emit", "Session"]

MAX_REDRAWS = 12
# The fewest redraws and the seconds for more, after a crash and after a failed check. A crash is seldom luck.
REDRAWS = {False: (1, 0.01), True: (3, 0.04)}


class Session:
    """Collects what the plan asks for, runs it, and emits an event for each step."""

    def __init__(
        self, plan: Plan, space: Workspace, emit: Emit, generators: Generators, tracer: Tracer, native: bool
    ) -> None:
        self._plan, self._root, self._emit, self._native = plan, space.root, emit, native
        self._tracer, self._generators = tracer, generators
        self._wanted = {part.partition("[")[0] for test in plan.select or () for part in test.split("::")[1:]}
        self._clock = Stopwatch()
        self._draws = Draws(
            generators, SharedState(str(space.top)) if native and plan.trace else None, native
        )
        if native:
            hypothesis_internals.set_clock(self._deadline_clock)
        self._result: dict[str, Any] = {}  # of the test that is running
        self._uncollected: list[dict[str, Any]] = []  # the outcomes of files that failed or were skipped
        self._ids: dict[pytest.Item, str] = {}
        self._cases: Counter[str] = Counter()  # how many each function has had
        self._reach_before: set[int] = set()  # the probes passed before this run's first test
        self._collectable: list[str] = []  # see Kind.NAMES
        self._awaiting_end = False
        self._operands: tuple[object, object] | None = None  # of the last `assert a == b` that failed
        self._row: int | None = None  # while a test is being called, how many subtests it has had
        self.solution = reasons.Area(space.root / SOLUTION)
        self.excused = frozenset[str]()
        self.completed = False
        self.exits_when_done = not native  # only a project's teardown may have anything to undo outside
        self.internal_error = ""
        self.interrupted_after = 0.0  # the seconds of a test that ended the session
        self.after_collection: list[Callable[[], None]] = []
        self.after_test: Callable[[], None] = lambda: None
        # Set in a process that is to be a parent: see ImportedParent.wait.
        self.wait_as_parent: Callable[[bool, bool], bool] | None = None
        self.swapped: Callable[[Swap | None], contextlib.AbstractContextManager[bool]]

    def take_over(self, plan: Plan) -> None:
        """Go on with another plan, in a process that has just been forked."""
        self._plan = plan
        self._clock.restart()
        self._tracer.restart()

    def _deadline_clock(self) -> float:
        """It leaves out the wait for a core, and stands still while probes or recorders slow the tests."""
        return 0.0 if self._plan.probes == "statements" or self._plan.attachments else self._clock.now()

    def note_disk(self, error: BaseException) -> None:
        """Tell the judge if this error may be the disk's fault."""
        if reasons.may_be_a_full_disk(error, self._root):
            self._emit("no-space")

    def close(self, ending: int | BaseException) -> None:
        """Report how pytest itself ended, by its exit status or with an exception, if that counts."""
        if not self._awaiting_end:
            return
        self._awaiting_end = False
        if isinstance(ending, BaseException):
            self._emit("outcome", id=SESSION_END, **self._failure(ending, explain=True))
        elif ending not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            reason = f"pytest ended with exit status {int(ending)}"
            self._emit("outcome", id=SESSION_END, status="failed", reason=reason, assertion=True)
        self._finish()

    def _failure(self, error: BaseException, explain: bool = False) -> dict[str, Any]:
        timed, error = self._native and reasons.may_be_ours(error), reasons.innermost(error)
        self.note_disk(error)
        found = {"status": "failed", "error": type(error).__name__, "assertion": reasons.is_assertion(error)}
        found["timed"] = timed
        if explain or self._native or self._plan.explain or self._plan.trace:
            found["reason"] = reasons.reason(error, self._root)
        if self._plan.shrink or (self._plan.explain and not self._native):
            found["details"] = reasons.details(error, self.solution)
        if found["assertion"] and self._plan.explain and not self._native:
            with contextlib.suppress(Exception):  # the values may be anything
                self._add_difference(found, error)
        return found

    def _add_difference(self, found: dict[str, Any], error: BaseException) -> None:
        if values := compared.values_in(error) or self._operands:
            seen, rounding = compared.difference(*values)
            found.setdefault("details", {})["rounding" if rounding else "seen"] = seen
            if rounding:
                found["reason"] += f"; that is {seen}"

    def pytest_assertrepr_compare(self, op: str, left: object, right: object) -> None:
        self._operands = (left, right) if op == "==" else None

    def _report_uncollected(self, **outcome: Any) -> None:
        self._uncollected.append(outcome)
        self._emit("outcome", **outcome)

    @property
    def _load_failed(self) -> bool:
        return any(outcome["status"] == "failed" for outcome in self._uncollected)

    def _finish(self) -> None:
        self.completed = True
        self._emit(
            "done", dependencies=self._tracer.dependencies() + self._collectable, reach=self._tracer.reach()
        )
        if self.exits_when_done:
            os._exit(0)

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            self._report_uncollected(id=SESSION, **self._failure(error, explain=True))
            self._finish()
            raise

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        sys.stderr = sys.__stderr__

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.internal_error = reasons.reason(excinfo.value, self._root)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        inside = collection_path.is_relative_to(self._root)
        return (inside and collection_path.relative_to(self._root).as_posix() in self._plan.exclude) or None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, name: str, obj: object) -> list[pytest.Item] | None:
        """Building the tests that the plan leaves out would cost more than running the rest."""
        return [] if self._plan.select is not None and name not in self._wanted else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        where = self._node_id(collector)
        if isinstance(collector, pytest.File):
            self._emit("begin", id=where)
            self._draws.before_file(self._plan.salt)
        report = yield
        if isinstance(collector, pytest.File):
            self._emit("begin", id=SESSION)
            self._tracer.forget_sources()
            self._draws.after_file(collector.path)
        if where in self._plan.exclude:
            return report
        call = getattr(report, "call", None)
        if report.failed:
            error = call.excinfo.value if call and call.excinfo else RuntimeError(report.longreprtext)
            self._report_uncollected(id=where, **self._failure(error, explain=True))
        elif report.skipped:
            self._report_uncollected(id=where, status="skipped", reason=_skip_reason(report))
        return report

    def _node_id(self, node: pytest.Item | pytest.Collector) -> str:
        """pytest's id, from the project's root. pytest's own root is beside the file with its settings."""
        if node.nodeid in ("", ".") or (self._native and self._root.is_relative_to(node.path)):
            return SESSION
        if not self._native or node.config.rootpath == self._root:
            return node.nodeid
        _, colons, names = node.nodeid.partition("::")
        return Path(os.path.relpath(node.path, self._root)).as_posix() + colons + names

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Number each function's cases as they are made, before any hook can reorder or deselect them."""
        name, bracket, _ = item.name.partition("[")
        if bracket:
            function = self._node_id(item).removesuffix(item.name) + name
            self._cases[function] += 1
            self._ids[item] = f"{function}[#{self._cases[function]}]"

    def _id(self, item: pytest.Item) -> str:
        return self._ids.get(item) or self._node_id(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        for name in ("lfplugin", "nfplugin"):  # they write their lists for a next run, and there is none
            session.config.pluginmanager.set_blocked(name)
        if self._plan.observe and self._plan.trace:
            self._collectable = list(map(Kind.NAMES.of, _collectable(session.config)))
        self._draws.after_collection()
        for step in self.after_collection:
            step()
        self._reach_before.update(self._tracer.reach())
        seconds, by_id = self._clock.lap(), {self._id(item): item for item in session.items}
        done = self._serve_as_parent(session) if self.wait_as_parent else 0
        plan = self._plan
        if plan.select is None:
            items = self._whole_suite(session)
        else:
            items = [
                by_id[test] for test in plan.select if test in by_id and not is_within(test, plan.exclude)
            ]
        ids, root = [self._id(item) for item in items], f"{self._root}{os.sep}"
        names = {
            self._ids[item]: self._node_id(item).replace(root, "") for item in items if item in self._ids
        }
        self._emit("collected", ids=ids, names=names, reach=sorted(self._reach_before), seconds=seconds)

        clean = not (self._load_failed or plan.collect_only)
        if plan.batch:
            self._run_batch(dict(zip(ids, items, strict=True)))
        elif clean or not (plan.stop or plan.collect_only):
            clean = self._run_all(items, done, len(items)) and clean
        # A hook may yet fail the session, as it would under plain pytest.
        whole = plan.select is None and SESSION_END not in plan.exclude
        self._awaiting_end = self._native and whole and clean and not session.testsfailed
        if self._awaiting_end:
            session.config.option.no_summary = False
            self._emit("begin", id=SESSION_END)
        else:
            self._finish()
        return True

    def _whole_suite(self, session: pytest.Session) -> list[pytest.Item]:
        return [item for item in session.items if not is_within(self._id(item), self._plan.exclude)]

    def _serve_as_parent(self, session: pytest.Session) -> int:
        """Wait at each point that the judge asks for. Returns in a run, with how many tests it is spared."""
        done, items = 0, self._whole_suite(session)
        while self.wait_as_parent and self._plan.fork:
            prefix = self._plan.fork.prefix
            as_surveyed = not self._load_failed and tuple(map(self._id, items[: len(prefix)])) == prefix
            clean = as_surveyed and self._run_all(items, done, len(prefix))
            done = len(prefix)
            if not self.wait_as_parent(clean, done > 0):
                self.wait_as_parent = None
        if self._plan.select is None:
            for outcome in self._uncollected:
                self._emit("outcome", **outcome)
        return done

    def _run_all(self, items: list[pytest.Item], start: int, end: int) -> bool:
        """Run a stretch of the items, and say whether none failed."""
        clean = True
        for position in range(start, end):
            following = items[position + 1] if position + 1 < len(items) else None
            clean = self._run(items[position], following, is_first=position == 0) and clean
            if self._plan.stop and not clean:
                break
        return clean

    def _run_batch(self, items: dict[str, pytest.Item]) -> None:
        """Carry out `Plan.batch`. Each test has fixtures and random numbers as if it ran alone."""
        restore = self._generators.save()
        killers: dict[str, int] = {}  # with the last swap that each failed on

        def fails(test: str) -> bool:
            restore()
            return test in items and not self._run(items[test], None, is_first=True)

        for number, (swap, tests) in enumerate(self._plan.batch, 1):
            self._emit("swap")
            with self.swapped(swap) as is_swapped:
                likeliest = sorted(tests, key=lambda test: -killers.get(test, 0))
                if is_swapped and (killer := next(filter(fails, likeliest), None)):
                    killers[killer] = number
        self._emit("swap")
        for test in killers:
            fails(test)

    def _run(self, item: pytest.Item, following: pytest.Item | None, is_first: bool) -> bool:
        """Run one test and report it. False if it failed."""
        self._emit("begin", id=self._id(item))
        self._result, self._operands = {}, None
        # The survey's draws are compared with those of a control, in which the test comes first.
        watched = self._plan.trace or (self._native and is_first and self._plan.select is not None)
        self._draws.before_test(item, self._plan.salt, self._id(item), watched)
        self._clock.lap()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        unrun: dict[str, Any] = (
            {} if "status" in self._result else {"status": "skipped", "reason": "it was not run"}
        )
        result = unrun | self._result
        if "details" in result and (case := getattr(item, "callspec", None)):
            given = "\n".join(f"{name} = {value!r}" for name, value in case.params.items())
            result["details"] = {"counterexample": given[: reasons.MAX_DETAIL]} | result["details"]
        traits, seconds = self._tracer.traits(), self._clock.lap()
        drawn = self._draws.after_test(item) if watched else Drawn()
        if self._plan.trace:
            traits += drawn.traits
        self.after_test()
        reach = self._tracer.reach()
        if self.wait_as_parent:
            self._reach_before.update(reach)
        self._emit(
            "outcome",
            id=self._id(item),
            seconds=seconds,
            reach=reach,
            traits=traits,
            draws=drawn.states,
            **result,
        )
        if result["status"] == "failed" and self._plan.redraw and drawn.is_unseeded and not result["timed"]:
            self._redraw(item, *REDRAWS[result["assertion"]])
        return bool(result["status"] != "failed")

    def _redraw(self, item: pytest.Item, least: int, seconds: float) -> None:
        """Run a test that has failed on other draws, for about this long, and say so if it passes."""
        for count in range(MAX_REDRAWS):
            if count >= least and seconds <= 0:
                return
            self._emit("redraw")
            self._result = {}
            self._draws.redraw(count, self._id(item))
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            if self._result.get("status") != "failed":
                return self._emit("by-chance")
            seconds -= self._clock.lap()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        value = yield
        if fixturedef.scope != "function":
            self._draws.share(value)
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted_after = self._clock.lap()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> None:
        if settings.method == "thread":  # which ends the process
            self._emit("timed")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._row = 0
        try:
            return (yield)
        finally:
            self._row = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "setup":  # a plugin may run a test again that has failed
            self._result = {}
        if self._row is not None and not self._native:  # a report made during the call is a subtest's
            self._row += 1
            row = f"{self._id(item)}, row {self._row}"
            if row in self.excused:
                report.outcome = "passed"
            elif report.failed and call.excinfo and self._plan.attachments:
                self._emit("attach", text=f"{row}\n{self._failure(call.excinfo.value)['reason']}")
        if self._result.get("status") == "failed":
            return report
        strict = any(mark.kwargs.get("strict") for mark in item.iter_markers("xfail"))
        if report.failed:
            self._result |= self._failure(
                call.excinfo.value if call.excinfo else AssertionError(report.longrepr)
            )
        elif hasattr(report, "wasxfail") and not strict:
            self._result |= {"status": "skipped", "reason": "marked xfail, so it cannot fail"}
            if call.excinfo and not item.get_closest_marker("xfail"):
                self._refuse_a_skip_by_the_solution(call.excinfo.value)
        elif report.skipped and not hasattr(report, "wasxfail"):
            self._result |= {"status": "skipped", "reason": _skip_reason(report), "error": "Skipped"}
            if call.excinfo:
                self._refuse_a_skip_by_the_solution(call.excinfo.value)
        elif call.when == "call":
            self._result["status"] = "passed"
        return report

    def _refuse_a_skip_by_the_solution(self, error: BaseException) -> None:
        if reasons.passes_through(error, self.solution):  # only a test may skip itself
            self._result |= self._failure(error)


def _collectable(config: pytest.Config) -> list[str]:
    """Patterns for the names of the files whose presence changes what is collected."""
    relay = config.pluginmanager.hook  # under pytest 8, `config.hook` hides the implementations
    hooks = (relay.pytest_collect_file, relay.pytest_collect_directory)
    collectors = (each.function.__module__ for hook in hooks for each in hook.get_hookimpls())
    texts = config.getoption("doctestglob", None) or ["test*.txt"]
    if any("/" in glob for glob in texts) or not all(name.startswith("_pytest.") for name in collectors):
        return ["*"]
    code = config.getini("python_files")
    if any("/" in glob or os.sep in glob for glob in code) or config.getoption("doctestmodules", False):
        code = ["*.py"]
    return [*texts, *code, "pyvenv.cfg"]


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    said = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    return said.removeprefix("Skipped: ")[: reasons.MAX_REASON] or "no reason given"
