"""The pytest plugin of a run: it carries out the plan and reports each outcome as it happens."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from headcheck.engine.child import attachments, reasons
from headcheck.engine.child.seeding import Dice
from headcheck.engine.child.tracing import Tracer
from headcheck.engine.model import SESSION, SOLUTION, Plan, Suite, Trait, file_of, is_within

Emit = Callable[..., None]
_UNUSED = ("stepwise", "faulthandler", "pastebin", "junitxml", "setuponly", "setupplan", "doctest")
_ONLY_HYPOTHESIS = (
    "-p",
    "_hypothesis_pytestplugin",
    "-o",
    "required_plugins=",
    *(f"-pno:{p}" for p in _UNUSED),
)


def pytest_targets(suite: Suite, plan: Plan, root: Path) -> list[str]:
    targets = suite.targets if plan.select is None else dict.fromkeys(map(file_of, plan.select))
    return [str(root / target) for target in targets if not is_within(target, plan.exclude)]


def pytest_arguments(suite: Suite, plan: Plan, root: Path, temp: Path, native: bool) -> list[str]:
    return [
        *("--rootdir", str(root), "--confcutdir", str(root), "--basetemp", str(temp / "pytest")),
        *("-o", "addopts=", "-o", f"cache_dir={temp / 'cache'}"),
        *(("-pno:headcheck",) if native else _ONLY_HYPOTHESIS),
        *suite.options,
        *("--capture=no", "--tb=no", "-qq", "--no-header", "--no-summary", "--maxfail=0"),
        f"--assert={'rewrite' if plan.explain else 'plain'}",
        *pytest_targets(suite, plan, root),
    ]


class Session:
    def __init__(self, plan: Plan, root: Path, emit: Emit, dice: Dice, tracer: Tracer) -> None:
        self._plan, self._root, self._emit, self._dice, self._tracer = plan, root, emit, dice, tracer
        self._wanted = {part.partition("[")[0] for test in plan.select or () for part in test.split("::")[1:]}
        attachments.connect(emit if plan.attachments else None)
        self._clock = _Stopwatch()
        self._result: dict[str, Any] = {}
        self._load_failed = False
        self._ids: dict[pytest.Item, str] = {}
        self._cases: Counter[str] = Counter()  # how many each function has had
        self.completed = False
        self.after_collection: list[Callable[[], None]] = []
        self.after_test: Callable[[], None] = lambda: None

    def _failure(self, error: BaseException) -> dict[str, Any]:
        error = reasons.innermost(error)
        found = {"status": "failed", "error": type(error).__name__, "assertion": reasons.is_assertion(error)}
        if self._plan.explain or self._plan.trace:
            found["reason"] = reasons.reason(error, self._root)
        if self._plan.shrink:
            found["details"] = reasons.details(error, self._root / SOLUTION)
        return found

    def fail(self, where: str, error: BaseException) -> None:
        self._load_failed = True
        reason = reasons.reason(reasons.innermost(error), self._root)
        self._emit("outcome", id=where, **self._failure(error) | {"reason": reason})

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        try:
            return (yield)
        except Exception as error:
            self.fail(SESSION, error)
            self._finish()
            raise

    def _finish(self) -> None:
        self.completed = True
        self._emit("done", dependencies=self._tracer.dependencies())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        sys.stderr = sys.__stderr__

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
        where = collector.nodeid if collector.nodeid not in ("", ".") else SESSION
        if isinstance(collector, pytest.File):
            self._emit("begin", id=where)
            self._dice.seed("")
        report = yield
        if isinstance(collector, pytest.File):
            self._emit("begin", id=SESSION)
        if where in self._plan.exclude:
            return report
        call = getattr(report, "call", None)
        if report.failed:
            self.fail(
                where, call.excinfo.value if call and call.excinfo else RuntimeError(report.longreprtext)
            )
        elif report.skipped:
            self._emit("outcome", id=where, status="skipped", reason=_skip_reason(report))
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Number each function's cases as they are made, before any hook can reorder or deselect them."""
        name, bracket, _ = item.name.partition("[")
        if bracket:
            function = item.nodeid.removesuffix(item.name) + name
            self._cases[function] += 1
            self._ids[item] = f"{function}[#{self._cases[function]}]"

    def _id(self, item: pytest.Item) -> str:
        return self._ids.get(item, item.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = [item for item in session.items if not is_within(self._id(item), self._plan.exclude)]
        if self._plan.select is not None:
            by_id = {self._id(item): item for item in items}
            items = [by_id[test] for test in self._plan.select if test in by_id]
        for step in self.after_collection:
            step()
        ids, root = [self._id(item) for item in items], f"{self._root}{os.sep}"
        names = {self._ids[item]: item.nodeid.replace(root, "") for item in items if item in self._ids}
        self._emit("collected", ids=ids, names=names, reach=self._tracer.reach(), seconds=self._clock.lap())
        if not (self._plan.collect_only or (self._load_failed and self._plan.stop)):
            for item, following in zip(items, [*items[1:], None], strict=False):
                if self._run(item, following) == "failed" and self._plan.stop:
                    break
        self._finish()
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None) -> str:
        self._emit("begin", id=self._id(item))
        self._result = {}
        self._dice.seed(self._id(item).partition("::")[2])
        self._clock.lap()
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        unrun: dict[str, Any] = (
            {} if "status" in self._result else {"status": "skipped", "reason": "it was not run"}
        )
        result = unrun | self._result
        if "details" in result and (case := getattr(item, "callspec", None)):
            given = "\n".join(f"{name} = {value!r}" for name, value in case.params.items())
            result["details"] = {"counterexample": given[: reasons.MAX_DETAIL]} | result["details"]
        traits = self._tracer.traits() + [Trait.RANDOM] * bool(result.pop("chance", False))
        seconds = self._clock.lap()
        self.after_test()
        self._emit(
            "outcome", id=self._id(item), seconds=seconds, reach=self._tracer.reach(), traits=traits, **result
        )
        return str(result["status"])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        # Hypothesis draws on the generators for its own ends, and is seeded apart.
        if self._plan.probes != "statements" or hasattr(getattr(item, "obj", None), "hypothesis"):
            return (yield)
        self._dice.mark()
        try:
            return (yield)
        finally:
            self._result["chance"] = self._dice.rolled()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._result.get("status") == "failed":
            return report
        strict = any(mark.kwargs.get("strict") for mark in item.iter_markers("xfail"))
        if report.failed:
            self._result |= self._failure(
                call.excinfo.value if call.excinfo else AssertionError(report.longrepr)
            )
        elif hasattr(report, "wasxfail") and not strict:
            self._result |= {"status": "skipped", "reason": "marked xfail, so it cannot fail"}
        elif report.skipped and not hasattr(report, "wasxfail"):
            self._result |= {"status": "skipped", "reason": _skip_reason(report), "error": "Skipped"}
            if call.excinfo and reasons.passes_through(call.excinfo.value, self._root / SOLUTION):
                self._result |= self._failure(call.excinfo.value)  # only a test may skip itself
        elif call.when == "call":
            self._result["status"] = "passed"
        return report


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    said = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
    return said.removeprefix("Skipped: ")[: reasons.MAX_REASON] or "no reason given"


class _Stopwatch:
    """CPU time plus time asleep: the wall clock less the time spent waiting for a core."""

    def __init__(self) -> None:
        self._clock = time.perf_counter  # taken before any test can replace it
        try:
            self._statistics: int | None = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        except OSError:
            self._statistics = None
        self._last = self._now()

    def _now(self) -> float:
        try:
            queued = 0 if self._statistics is None else int(os.pread(self._statistics, 128, 0).split()[1])
        except (OSError, ValueError, IndexError):
            queued = 0
        return self._clock() - queued / 1e9

    def lap(self) -> float:
        last, self._last = self._last, self._now()
        return max(0.0, self._last - last)
