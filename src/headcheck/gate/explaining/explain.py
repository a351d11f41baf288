"""Explain why a mutant survived, by comparing the calls of its function on the original and on the mutant.

Either it behaved differently and no assertion noticed, or no input told it from the original. The second is
no proof of equivalence: it says only that the tests lack an input, if there is one.
"""

import ast
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from headcheck.engine.compiling import parse
from headcheck.engine.model import Plan
from headcheck.engine.parallel import thread_map
from headcheck.engine.reach import is_jitted, outer_functions
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation
from headcheck.gate.explaining.calls import RESULT, Call, Change, changes
from headcheck.gate.explaining.differences import MISSING, Difference
from headcheck.gate.finding.plan import Planned
from headcheck.gate.reporting.report import Kind
from headcheck.support.reporting.blocks import plural

Calls = Mapping[str, Sequence[Call]]  # in order, by the name of the test; outside any test that is empty
SLOWDOWN = 10  # how much longer a test may take while its calls are recorded
_DECORATOR = '@__import__("headcheck.gate.explaining.recorder", fromlist=["_"]).record'


class Explanation(NamedTuple):
    """What the calls show. `kind` is the fact to act on, and `evidence` is for a reader."""

    kind: Kind | None = None
    evidence: str = ""


def _function_index(mutant: Planned) -> int | None:
    """Which of its module's functions holds the mutant, if that is one whose calls can be compared."""
    for index, (function, _) in enumerate(outer_functions(parse(mutant.source))):
        first = min(part.lineno for part in (function, *function.decorator_list))
        if first <= mutant.lines[0] <= (function.end_lineno or 0):
            lazy = any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(function))
            return (
                None if lazy or is_jitted(function) or isinstance(function, ast.AsyncFunctionDef) else index
            )
    return None


def _with_recorder(source: str, index: int) -> str:
    """The source with the recorder on one function: outside @no_grad, but inside @property and its like."""
    function = list(outer_functions(parse(source)))[index][0]
    lines = source.split("\n")
    indent = lines[function.lineno - 1][: function.col_offset]
    wrappers = list(itertools.takewhile(lambda d: "grad" in ast.unparse(d), function.decorator_list[::-1]))
    lines.insert((wrappers[-1] if wrappers else function).lineno - 1, indent + _DECORATOR)
    return "\n".join(lines)


def _sentence(change: Change) -> str:
    """The words that follow the call."""
    part, path, found, output = change
    if part == "error":
        old, new = (f"raised {error}" if error else "returned" for error in (found.original, found.mutant))
        return f" {new}, where the original {old}"
    if part == "gradient":
        subject = f"{path}.grad" if output == RESULT else f"from {output}, {path}.grad"
        return f": the gradient differs, and no assertion checks it: {found.describe(subject)}"
    if part == "result":
        if path == RESULT and found.aspect == "value" and not found.index and found.size <= 1:
            return f" returned {found.mutant}, where the original returned {found.original}"
        return f": {found.describe(path)}"
    if found.aspect != "presence":
        return f": afterwards {found.describe(path)}"
    if found.original == MISSING:
        return f": it changed {path}, which the original leaves alone"
    return f": it left {path} alone, which the original changes"


def _repeats(call: Call, again: Call | None) -> bool:
    return again is not None and call.given == again.given and not changes(call, again)


def compare(original: Calls, again: Calls, mutant: Calls) -> Explanation:
    """Compare the mutant's calls with the original's, as far as the original's second run repeats them."""
    settled = original.keys() == again.keys() == mutant.keys()
    rounding: list[Difference] = []
    for test, calls in original.items():
        for usual, repeated, changed in itertools.zip_longest(
            calls, again.get(test, []), mutant.get(test, [])
        ):
            if not (usual and changed and _repeats(usual, repeated) and usual.given == changed.given):
                settled = False
                break
            for change in changes(usual, changed):
                if change.difference.is_real:
                    where = f"in {test}, " if test else ""
                    return Explanation("unnoticed", where + usual.shown + _sentence(change))
                settled = settled and change.difference.aspect == "rounding"
                rounding.append(change.difference)
    every = [call for calls in original.values() for call in calls]
    # Calls that return nothing and change no argument do their work out of sight.
    visible = any(
        call.error or call.state or (call.result and call.result[RESULT].type != "NoneType") for call in every
    )
    if not (settled and visible and all(call.whole for call in every)):
        return Explanation()
    same = "the same result"
    if rounding:
        largest = max(rounding, key=lambda found: found.gap)
        same = f"no difference beyond rounding (at most {largest.gap:.1g}, in {largest.precision})"
    return Explanation(
        "indistinct", f"{same} in {plural(len(every), 'recorded call')}. Another input may yet differ"
    )


def explain(
    runner: Runner,
    validation: Validation,
    survivors: Sequence[Planned],
    done: Callable[[Planned, Explanation], None],
) -> None:
    """Give each survivor's explanation to `done`.

    The tests that reach a survivor run once on it. They run twice on the original, which serves all the
    survivors of that function that the same tests reach.
    """
    runner = dataclasses.replace(runner, settings=dataclasses.replace(runner.settings, guard=None))
    limits = validation.limits(runner.limits)
    limits = dataclasses.replace(
        limits, per_test={test: SLOWDOWN * seconds for test, seconds in limits.per_test.items()}
    )
    groups: Mapping[tuple[str, int | None, tuple[str, ...]], list[Planned]] = defaultdict(list)
    for mutant in survivors:
        reaching = set(validation.reaching(runner.probes.site(mutant.mutant)))
        tests = tuple(test for test in validation.valid if test in reaching)
        groups[mutant.module, _function_index(mutant), tests].append(mutant)

    def examine(key: tuple[str, int | None, tuple[str, ...]]) -> None:
        module, index, tests = key
        hide: Callable[[str], str] = str

        def calls(source: str) -> Calls:
            """The function's calls while the tests run. There are none unless all the tests pass."""
            nonlocal hide
            if not tests or index is None:
                return {}
            record = runner.run(
                {module: _with_recorder(source, index)}, Plan(select=tests, attachments=True), limits
            )
            hide = record.secrets.hide if record.secrets else hide
            found = defaultdict(list)
            for test, text in record.attachments if record.finished and not record.failure else ():
                found[validation.name(test) if "::" in test else ""].append(Call.from_json(text))
            return found

        source = runner.subject.modules[module]
        original = calls(source)
        again = calls(source) if original else {}
        for mutant in groups[key]:
            changed = calls(mutant.mutant.apply(source)) if again else {}
            kind, evidence = compare(original, again, changed) if changed else Explanation()
            done(mutant, Explanation(kind, hide(evidence)))

    thread_map(examine, list(groups), runner.executor.slots)
