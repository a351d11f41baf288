"""Why a mutant survived, from the calls of its function on the reference and on the mutant.

Either it behaved differently and no assertion noticed, or no input told it from the original. The second is
no proof of equivalence: it says only that the tests lack an input, if there is one.
"""

import ast
import dataclasses
import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from headcheck.engine.compiling import parse
from headcheck.engine.model import Plan
from headcheck.engine.parallel import thread_map
from headcheck.engine.reach import is_jitted, outer_functions
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation
from headcheck.generated.plan import Planned
from headcheck.generated.report import Kind, plural

Calls = dict[str, list[dict[str, Any]]]  # by test, in order
Finding = tuple[Kind | None, str]
_FACTS = ("given", "gave", "left")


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


def _recorded(
    runner: Runner, validation: Validation, module: str, source: str, index: int, tests: tuple[str, ...]
) -> Calls | None:
    """The calls of one function while these tests run, or None unless all of them pass."""
    function = list(outer_functions(parse(source)))[index][0]
    lines = source.split("\n")
    indent = lines[function.lineno - 1][: function.col_offset]
    with tempfile.TemporaryDirectory(prefix="headcheck-") as folder:
        log = Path(folder, "calls")
        log.touch()
        # Outside @no_grad, whose effect should be seen, but inside @property and its like.
        wrappers = list(
            itertools.takewhile(lambda d: "grad" in ast.unparse(d), reversed(function.decorator_list))
        )
        line = (wrappers[-1] if wrappers else function).lineno - 1
        lines.insert(
            line, f'{indent}@__import__("headcheck.generated.recorder", fromlist=["_"]).record({str(log)!r})'
        )
        limits = validation.limits(runner.limits)
        limits = dataclasses.replace(
            limits, per_test={test: 5 * seconds for test, seconds in limits.per_test.items()}
        )
        record = runner.run({module: "\n".join(lines)}, Plan(select=tests), limits)
        if not record.finished or record.failure:
            return None
        calls: Calls = defaultdict(list)
        for written in log.read_bytes().splitlines():
            call = json.loads(written)
            calls[call["test"]].append(call)
    return calls


def _facts(call: dict[str, Any] | None) -> list[str] | None:
    return [call[fact] for fact in _FACTS] if call else None


def compare(reference: Calls, again: Calls, mutant: Calls) -> Finding:
    """Only where two runs of the reference agree can a difference be laid to the mutant."""
    settled = reference.keys() == again.keys() == mutant.keys()
    for test, calls in reference.items():
        for usual, repeated, changed in itertools.zip_longest(
            calls, again.get(test, []), mutant.get(test, [])
        ):
            if (
                not (usual and changed)
                or _facts(usual) != _facts(repeated)
                or usual["given"] != changed["given"]
            ):
                settled = False
                break
            where = f"in {test}, " * bool(test) + usual["call"]
            if usual["gave"] != changed["gave"]:
                if usual["said"] == changed["said"]:
                    return (
                        "unnoticed",
                        f"{where} gave a result that differs within {usual['said'].partition(' ')[2]}",
                    )
                return "unnoticed", f"{where} {changed['said']}, where the original {usual['said']}"
            if usual["left"] != changed["left"]:
                return "unnoticed", f"{where} left its arguments in another state than the original did"
    every = [call for calls in reference.values() for call in calls]
    if settled and all(call["seen"] for call in every) and not all(call["silent"] for call in every):
        return (
            "indistinct",
            f"the same result in {plural(len(every), 'recorded call')}. Another input may yet differ",
        )
    return None, ""


def explain(
    runner: Runner,
    validation: Validation,
    survivors: Sequence[Planned],
    done: Callable[[Planned, Finding], None],
) -> None:
    """Run the tests that reach a survivor once on it, and twice on the reference for it and its like."""
    runner = Runner(
        runner.executor,
        runner.environment,
        runner.suite,
        runner.subject,
        dataclasses.replace(runner.settings, guard=None),
        runner.limits,
    )
    groups: Mapping[tuple[str, int | None, tuple[str, ...]], list[Planned]] = defaultdict(list)
    for mutant in survivors:
        reaching = set(validation.reaching(runner.probes.site(mutant.mutant)))
        tests = tuple(test for test in validation.valid if test in reaching)
        groups[mutant.module, _function_index(mutant), tests].append(mutant)

    def examine(key: tuple[str, int | None, tuple[str, ...]]) -> None:
        module, index, tests = key

        def calls(source: str) -> Calls | None:
            return (
                _recorded(runner, validation, module, source, index, tests)
                if tests and index is not None
                else None
            )

        source = runner.subject.modules[module]
        reference = calls(source)
        again = calls(source) if reference else None
        for mutant in groups[key]:
            changed = calls(mutant.mutant.apply(source)) if again else None
            done(
                mutant, compare(reference, again, changed) if reference and again and changed else (None, "")
            )

    thread_map(examine, list(groups), runner.executor.slots)
