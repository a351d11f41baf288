"""Explain why a mutant survived, by comparing the calls of its function on the original and on the mutant.

Either it behaved differently and no assertion noticed, or no input told it from the original. The second is
no proof of equivalence: it says only that the tests lack an input, if there is one.
"""

import ast
import dataclasses
import functools
import itertools
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from headcheck.engine.compiling import parse
from headcheck.engine.forks import Forks
from headcheck.engine.model import Edit, Limits, Mutant, Plan, is_test
from headcheck.engine.parallel import thread_map
from headcheck.engine.reach import is_jitted, outer_functions
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation
from headcheck.gate.explaining.calls import RESULT, RecordedCall, changes
from headcheck.gate.explaining.differences import Difference
from headcheck.gate.finding.plan import Planned
from headcheck.gate.reporting.report import Kind
from headcheck.mutants.operators.source import Function, defaults, lines_of, parameters
from headcheck.support.redaction import Secrets
from headcheck.support.reporting.blocks import plural

SLOWDOWN = 10  # how much longer a test may take while its calls are recorded
MAX_CALLS = 2000  # of one test
# Explanations may take this share of the time of the tests that gave the verdicts, and a little more.
SHARE, SPARE_SECONDS = 0.12, 0.5
_RECORD = 'return __import__("headcheck.gate.explaining.recorder", fromlist=["_"]).record'
_IN_FULL = "--only compares every call"


class Explanation(NamedTuple):
    """What the calls show. `kind` is the fact to act on. Without one, `evidence` says why there is none."""

    kind: Kind | None = None
    evidence: str = ""
    partial: bool = False  # later calls might tell more


@dataclass
class RecordedCalls:
    """The calls of one run, in order, by the name of their test. Outside any test that is empty."""

    calls: dict[str, list[RecordedCall]] = field(default_factory=dict)
    complete: bool = True  # no call went unrecorded
    seconds: float = 0.0
    tests: tuple[str, ...] = ()  # the ids of those that made a call
    secrets: Secrets | None = None  # which the calls may hold


def recording_limits(runner: Runner, validation: Validation) -> Limits:
    """With room for the time that recording takes."""
    limits = validation.limits(runner.limits)
    return dataclasses.replace(limits, per_test={test: SLOWDOWN * s for test, s in limits.per_test.items()})


def _with_recorder(mutant: Planned, edited: bool, quota: tuple[list[int], float | None]) -> str:
    """The module, with or without the mutant, in which its function hands its body to the recorder.

    The signature stays as it is, so the run can be forked from an imported parent as any mutant's is.
    """
    source, change, old = mutant.source, mutant.candidate, mutant.function
    assert old is not None
    starts, lines = mutant.code.line_starts, lines_of(old)
    start, end = starts[lines[0] - 1], starts[lines[-1]]
    text = source[start:end]
    if edited:
        text = source[start : change.start] + change.text + source[change.end : end]
    function, _ = next(outer_functions(parse(f"if 1:\n{text}" if old.col_offset else text)))
    names = [parameter.arg for parameter in parameters(function)]
    usual = {name: ast.unparse(value) for name, value in defaults(function).items()}
    for collector, empty in ((function.args.vararg, "()"), (function.args.kwarg, "{}")):
        if collector:
            names.append(collector.arg)
            usual[collector.arg] = empty
    given = ", ".join(names)
    body, call = parse(
        f"def _body({given}): 0\n{_RECORD}(_body, {old.name!r}, {usual}, {quota}, {given})"
    ).body
    vars(body)["body"], function.body = function.body, [body, call]
    if (docstring := ast.get_docstring(old, clean=False)) is not None:  # on one line, so indenting spares it
        function.body.insert(0, ast.Expr(ast.Name(repr(docstring))))
    indent = mutant.code.lines[old.lineno - 1][: old.col_offset]
    return f"{source[:start]}{textwrap.indent(ast.unparse(function), indent)}\n{source[end:]}"


def _changed_default(mutant: Planned) -> str:
    """The parameter whose default it changes, if any."""
    assert mutant.function is not None
    spans = {name: mutant.code.span(value) for name, value in defaults(mutant.function).items()}
    return next((name for name, (start, end) in spans.items() if start <= mutant.candidate.start <= end), "")


def _obstacle(function: Function | None) -> str | None:
    """Why a function's calls cannot be recorded."""
    if function is None:
        return "it lies outside any function"
    if is_jitted(function):
        return "its function is compiled"
    lazy = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(function))
    if lazy or isinstance(function, ast.AsyncFunctionDef):
        return "its function is a generator or a coroutine"
    return None


def compare(
    original: RecordedCalls, mutant: RecordedCalls, again: Callable[[], RecordedCalls], default: str = ""
) -> Explanation:
    """A difference counts if the original's second run, `again`, repeats that call and those before it.

    `default` names the parameter whose default the mutant changes, and which may therefore differ.
    """
    doubt, rounding = "", list[Difference]()
    for test, calls in original.calls.items():
        for index, (usual, changed) in enumerate(itertools.zip_longest(calls, mutant.calls.get(test, []))):
            if not (usual and changed and usual.given | {default: ""} == changed.given | {default: ""}):
                doubt = "it is not called with the same arguments in every run"
                break
            differing = changes(usual, changed)
            if real := [change for change in differing if change.difference.is_real]:
                repeated = again().calls.get(test, [])[index : index + 1]
                if repeated and repeated[0].given == usual.given and not changes(usual, repeated[0]):
                    where = f"in {test}, " if test else ""
                    return Explanation("unnoticed", where + usual.shown + real[0].sentence())
                doubt = "the original's own results vary from run to run"
                break
            rounding += [change.difference for change in differing]
    every = [call for calls in original.calls.values() for call in calls]
    if doubt or not every:
        return Explanation(None, doubt or "no call to its function could be recorded")
    if not (original.complete and mutant.complete):
        return Explanation(
            None, f"its first {plural(len(every), 'call')} showed no difference; {_IN_FULL}", True
        )
    if not all(call.whole for call in every) or any(found.aspect == "unknown" for found in rounding):
        return Explanation(None, "its result is a function or an iterator, or is too large")
    if all(not (call.error or call.state) and call.result[RESULT].type == "NoneType" for call in every):
        return Explanation(None, "its function returns nothing, and changes nothing that is recorded")
    same = "the same result"
    if rounding:
        largest = max(rounding, key=lambda found: found.gap)
        same = f"no difference beyond rounding (at most {largest.gap:.1g}, in {largest.precision})"
    calls_made = plural(len(every), "recorded call")
    return Explanation("indistinct", f"{same} in {calls_made}. Another input may yet differ")


class _Explainer:
    """The tests that reach a survivor run once on it, and twice on the original.

    The original's runs serve all the survivors of that function that the same tests reach.
    """

    def __init__(self, runner: Runner, validation: Validation) -> None:
        self._runner = dataclasses.replace(runner, settings=dataclasses.replace(runner.settings, guard=None))
        self._validation, self._limits = validation, recording_limits(runner, validation)
        self._forks = Forks(validation, validation.excluded)
        self.spent: list[float] = []  # the seconds that the tests of each run took

    def tests_for(self, mutant: Planned) -> tuple[str, ...]:
        """Those that reach it: the quick ones first, and a case of each function before any second case."""
        validation, cases = self._validation, Counter[str]()
        reaching = set(validation.reaching(self._runner.probes.site(mutant.mutant)))

        def turn(test: str) -> tuple[int, int]:
            cases[test.partition("[")[0]] += 1
            return int(math.log2(1 + 10 * validation.tests[test].seconds)), cases[test.partition("[")[0]]

        return tuple(sorted((test for test in validation.valid if test in reaching), key=turn))

    def _record(
        self, mutant: Planned, edited: bool, plan: Plan, calls: list[int], seconds: float | None
    ) -> RecordedCalls:
        variant = {mutant.module: _with_recorder(mutant, edited, (calls, seconds))}
        record = self._runner.run(variant, plan, self._limits)
        found = RecordedCalls(seconds=sum(outcome.seconds for outcome in record.outcomes))
        self.spent.append(found.seconds)
        found.complete = record.finished and all(text for _, text in record.attachments)
        found.tests = tuple(
            dict.fromkeys(test for test, text in record.attachments if text and is_test(test))
        )
        found.secrets = record.secrets
        for test, text in record.attachments:
            if text:
                name = self._validation.name(test) if is_test(test) else ""
                found.calls.setdefault(name, []).append(RecordedCall.from_json(text))
        return found

    def _without_secrets(self, explanation: Explanation, secrets: Secrets | None) -> Explanation:
        """If the project names a credential that is a number, any number may have been computed from it."""
        if secrets is None:
            return explanation
        evidence = secrets.hide(explanation.evidence)
        names = [name.encode() for name, decoy in secrets.decoys().items() if decoy.strip().isdigit()]
        code = [data for path, data in self._runner.suite.files.items() if names and path.endswith(".py")]
        if explanation.kind == "unnoticed" and any(name in data for name in names for data in code):
            evidence = re.sub(r"\b\d+([.,]\d+)*", "#", evidence)
        return explanation._replace(evidence=evidence)

    def examine(
        self, tests: tuple[str, ...], mutants: Sequence[Planned], seconds: float, deep: bool
    ) -> list[Explanation]:
        """Each run may take `seconds`. Only if `deep` does it use them for more than the first calls."""
        first = mutants[0]
        entry = Edit(first.candidate.start, first.candidate.start, "")  # has the probes of its whole function
        fork = self._forks.after_collection(
            self._runner.probes.site(Mutant("", first.module, (entry,))), True
        )
        plan = Plan(select=tests, stop=False, attachments=True, fork=fork)
        wanted = [MAX_CALLS] * (len(tests) + 1)
        original = self._record(first, False, plan, wanted, min(seconds, 1e6) if deep else 0)
        if not deep and original.seconds > seconds + SPARE_SECONDS / len(mutants):
            return [Explanation(None, f"its tests are too slow to run again; {_IN_FULL}")] * len(mutants)
        plan = dataclasses.replace(plan, select=original.tests or tests[:1])
        quota = list(map(len, original.calls.values()))
        again = functools.cache(lambda: self._record(first, False, plan, quota, None))
        found = []
        for mutant in mutants:
            changed = self._record(mutant, True, plan, quota, None) if quota else RecordedCalls()
            explanation = compare(original, changed, again, _changed_default(mutant))
            found.append(self._without_secrets(explanation, original.secrets))
        return found


def explain(
    runner: Runner,
    validation: Validation,
    survivors: Sequence[Planned],
    done: Callable[[Planned, Explanation], None],
    test_seconds: float,
) -> None:
    """Give each survivor's explanation to `done`, in a SHARE of the time that the verdicts took.

    All get their first calls compared. What is left of the time goes to those that these did not explain.
    """
    explainer = _Explainer(runner, validation)
    groups: dict[tuple[Function | None, tuple[str, ...]], list[Planned]] = defaultdict(list)
    for mutant in survivors:
        tests = explainer.tests_for(mutant)
        if obstacle := _obstacle(mutant.function):
            done(mutant, Explanation(None, obstacle))
        elif not tests:
            done(mutant, Explanation(None, "no test was seen to call its function"))
        else:
            groups[mutant.function, tests].append(mutant)
    pending = [(tests, mutants) for (_, tests), mutants in groups.items()]
    partial: dict[str, Explanation] = {}

    def examine(group: tuple[tuple[str, ...], list[Planned]], seconds: float, deep: bool) -> None:
        for mutant, explanation in zip(group[1], explainer.examine(*group, seconds, deep), strict=True):
            if explanation.partial and not deep:
                partial[mutant.id] = explanation
            else:
                partial.pop(mutant.id, None)
                done(mutant, explanation)

    for deep in (False, True):
        spent = explainer.spent
        seconds = (SHARE * test_seconds - sum(spent)) / max(1, sum(len(group) + 2 for _, group in pending))
        if not deep or seconds * len(spent) > 2 * sum(spent):  # or the first calls are all that fits
            thread_map(functools.partial(examine, seconds=seconds, deep=deep), pending, runner.executor.slots)
        pending = [
            (tests, left) for tests, group in pending if (left := [m for m in group if m.id in partial])
        ]
    for mutant in survivors:
        if mutant.id in partial:
            done(mutant, partial[mutant.id])
