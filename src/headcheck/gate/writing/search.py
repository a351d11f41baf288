"""Find, for each survivor of one module, a small test that passes on the original and fails on the mutant.

This runs the user's code on new inputs, so the judge starts it inside the sandbox. The order is: the tests
already found, the recorded calls, and then variations of those.
"""

import contextlib
import dataclasses
import importlib
import itertools
import json
import math
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from headcheck.engine.child.attachments import attach
from headcheck.gate.explaining.calls import Change, changes
from headcheck.gate.explaining.differences import differences
from headcheck.gate.reporting.report import Unwritten
from headcheck.gate.writing import confinement, invariances
from headcheck.gate.writing.assertions import RAISES_NOTHING, STAYS_FINITE, is_public, pins
from headcheck.gate.writing.capture import unpack
from headcheck.gate.writing.drafts import Draft
from headcheck.gate.writing.ranges import Ranges
from headcheck.gate.writing.recorded import FIRST_SECONDS, Recorded
from headcheck.gate.writing.shrinking import shrink
from headcheck.gate.writing.switching import Switch, Switchboard
from headcheck.gate.writing.tasks import SearchTask
from headcheck.gate.writing.trial import VALIDATOR, Replay, passes, run_scenario
from headcheck.gate.writing.values import Instance, Scenario, arrays_in
from headcheck.gate.writing.variations import (
    Variations,
    nudged,
    with_dtype,
    with_gradients,
    with_new_elements,
)

SEARCH_SECONDS = 2.5  # of CPU time for each survivor, before shrinking
MAX_VARIATIONS = 1000
MAX_GROWTH = 1000  # of a result, over the recorded one
MAX_DRAFTS = 3  # for one survivor, while each has an oddity
MAX_ODDITIES = 2  # so an odd value is pinned only on ordinary inputs
MAX_REFUSALS = 4  # trials that may run out of time, for one survivor
CONFIRMATIONS = 3  # other inputs on which the original must have an invariance
SEEDS = range(2, 32)  # a test must hold under each, so that it pins no random draw


def _kills(switch: Switch, draft: Draft, seeds: Iterable[int] = (1,)) -> bool:
    with switch():
        return all(passes(draft, seed) is False for seed in seeds)


def _is_steady(draft: Draft, trial: Replay) -> bool:
    """Whether it holds with the inputs' last bits changed. If not, it would fail on another machine."""
    near = nudged(trial.scenario, (), by=1e-14 if trial.precision == "float64" else 3e-7).written[0].lines
    return bool(passes(dataclasses.replace(draft, lines=[*near, *draft.lines[len(near) :]])))


def _merit(draft: Draft) -> tuple[bool, int, bool]:
    """Better is a test with an assertion, then one with fewer oddities, then one with no expected number."""
    return RAISES_NOTHING not in draft.name, -draft.oddities, draft.style == "invariance"


class _SurvivorSearch:
    """The search for one survivor."""

    def __init__(self, task: SearchTask, switch: Switch, ranges: Ranges, file: str) -> None:
        self._task, self._switch, self._ranges, self._file = task, switch, ranges, file
        self._deadline = time.process_time() + SEARCH_SECONDS
        self._refusals = 0
        self._seen: set[str] = set()
        self.found: list[Draft] = []
        self.differed = False

    def is_over(self, spare_seconds: float = 0) -> bool:
        late = time.process_time() > self._deadline - spare_seconds
        is_served = len(self.found) >= MAX_DRAFTS or any(not draft.oddities for draft in self.found)
        return is_served or late or self._refusals >= MAX_REFUSALS

    def _separates(self, draft: Draft) -> bool:
        return _kills(self._switch, draft) and bool(passes(draft))

    def _outside(self, scenario: Scenario) -> bool:
        return self._ranges.excludes(scenario, self._task["boundaries"])

    def _accepted(self, scenario: Scenario, recorded: Replay) -> Replay | None:
        """The original's trial, unless the input is one that the original plainly is not meant for."""
        trial = run_scenario(scenario, recorded.allowance)
        self._refusals += trial.effects.refused
        if trial.effects.refused or not trial.reached_call:
            return None
        if trial.error:
            return trial if trial.raiser else None
        is_empty = any(0 in leaf.shape for leaf in trial.call.result.values())
        if is_empty and not any(0 in array.shape for array in arrays_in(scenario)):
            return None
        is_tame = trial.is_finite and trial.magnitude < MAX_GROWTH * recorded.magnitude
        return trial if is_tame or not recorded.is_finite else None

    def _contrast(self, original: Replay | None) -> list[Change]:
        """The real differences that a caller could see."""
        if original is None:
            return []
        with self._switch():
            mutant = run_scenario(original.scenario, original.allowance)
        self._refusals += mutant.effects.refused
        has_past = isinstance(target := original.scenario.target, Instance) and target.calls
        if mutant.effects.refused or (has_past and not mutant.reached_call):  # that call is the one to test
            return []
        found = [change for change in changes(original.call, mutant.call) if change.difference.is_real]
        self.differed |= bool(found) and not self._outside(original.scenario)
        # What differed already is not this call's doing, even if it returns the object.
        earlier = {path for path, _ in differences(original.before, mutant.before)}
        if original.returns_a_variable:
            earlier |= {f"result.{path.partition('.')[2]}" for path in earlier}
        return [
            c
            for c in found
            if is_public(original, c.path) and (c.part == "gradient" or c.path not in earlier)
        ]

    def _is_rounding(self, original: Replay, differing: list[Change]) -> bool:
        """Whether a gap between floats is luck: it goes with a nudge of the inputs, or in float64."""
        found = [change.difference for change in differing]
        if not all(difference.precision and math.isfinite(difference.gap) for difference in found):
            return False
        near = nudged(original.scenario, self._task["constants"])
        if near.text != original.scenario.text:
            trial = self._accepted(near, original)
            if trial and not trial.error and not self._contrast(trial):
                return True
        if original.precision == "float64":
            return False
        precise = run_scenario(with_dtype(original.scenario, "float64"), original.allowance)
        if precise.error or precise.effects.refused:  # as with float32 weights
            return all(each.gap < 0.01 * abs(float(each.original)) for each in found)
        gaps = [change.difference.gap or math.inf for change in self._contrast(precise)]
        return max(gaps, default=0) < max(each.gap for each in found) / 10

    def _pin(self, original: Replay | None) -> Draft | None:
        """An input out of range may only be refused. One that is huge or zero may also stay finite."""
        differing = self._contrast(original)
        if not (original and differing):
            return None
        if (
            (raiser := original.raiser)
            and raiser.co_filename != self._file
            and not VALIDATOR.search(raiser.co_name)
        ):
            return None  # another module's error shows only that something was passed on
        drafts = pins(original, differing)
        if not original.error and self._outside(original.scenario):
            if self._ranges.excludes(original.scenario, (), wide=True):
                return None
            drafts = (one for one in drafts if STAYS_FINITE in one.name and arrays_in(original.scenario))
        elif self._is_rounding(original, differing):
            return None
        elif any(change.part == "state" for change in differing):
            drafts = itertools.chain(invariances.arguments_left_alone(original), drafts)
        return next((one for one in drafts if self._separates(one) and _is_steady(one, original)), None)

    def _invariance(self, witness: Replay, recorded: Replay, path: str) -> Draft | None:
        """A relation that the original has on this input and on others, and that the mutant breaks."""

        def relations(scenario: Scenario) -> dict[str, Draft]:
            trial = self._accepted(scenario, recorded)
            return invariances.relations(trial, path) if trial and not self._outside(scenario) else {}

        # In half precision, rounding hides whether a relation holds.
        first = witness.scenario
        if "float16" in witness.precision:
            first = with_dtype(first, "float32")
        scenarios = [first, *(with_new_elements(first, n) for n in range(CONFIRMATIONS))]
        trials = [self._accepted(scenario, recorded) for scenario in scenarios]
        if len({trial.leaves.get(path) for trial in trials if trial}) < 2:  # a constant has every invariance
            return None
        offers = list(map(relations, scenarios))
        for claim in offers[-1]:
            drafts = [(s, offer[claim]) for s, offer in zip(scenarios, offers, strict=True) if claim in offer]
            if len(drafts) < CONFIRMATIONS or not all(passes(d) for _, d in drafts[::-1]):
                continue

            def breaks(scenario: Scenario, claim: str = claim) -> bool:
                draft = relations(scenario).get(claim)
                return draft is not None and self._separates(draft)

            if broken := next((scenario for scenario, draft in drafts if _kills(self._switch, draft)), None):
                return relations(shrink(broken, recorded.scenario, breaks)).get(claim)
        return None

    def _shrunk_pin(self, witness: Replay, recorded: Replay, first: Draft) -> Draft:
        """On ordinary numbers, if those will do. Shrinking adds no oddity."""
        for seed in range(4 if first.oddities else 0):
            other = self._accepted(with_new_elements(witness.scenario, seed), recorded)
            if other and (draft := self._pin(other)) and _merit(draft) > _merit(first):
                witness, first = other, draft
        drafts = {witness.scenario.text: first}
        bare = first.style == "error" or (witness.scenario.constructs and "expected" not in first.lines[-1])

        def holds(scenario: Scenario) -> bool:
            if time.process_time() > self._deadline + SEARCH_SECONDS or self._refusals > 2 * MAX_REFUSALS:
                return False
            draft = self._pin(self._accepted(scenario, recorded))
            if draft and draft.style == first.style and _merit(draft) >= _merit(first):
                drafts[scenario.text] = draft
            return scenario.text in drafts

        return drafts[shrink(witness.scenario, recorded.scenario, holds, bare).text]

    def _consider(self, original: Replay | None, recorded: Replay) -> None:
        """If the mutant differs on this trial's input, draft a test from it."""
        # A difference that the original shows against itself, such as a clock's, gives no test that passes.
        if not (original and (first := self._pin(original))):
            return
        results = [change for change in self._contrast(original) if change.part == "result"]
        values = (change.path for change in results if change.difference.aspect == "value")
        draft = None
        if first.style == "pin" and not original.effects.warned:
            draft = self._invariance(original, recorded, next(values, "result"))
        if not (draft and draft.is_small):
            draft = self._shrunk_pin(original, recorded, first)
        is_fit = draft.is_small and draft.oddities <= MAX_ODDITIES
        if not (is_fit and passes(draft, 1, FIRST_SECONDS, dateless=True)):
            return
        if all(passes(draft, seed) for seed in SEEDS) and _kills(self._switch, draft, SEEDS[:6]):
            self.found.append(draft)

    def _consider_variation(self, scenario: Scenario, recorded: Replay) -> None:
        tracked = with_gradients(scenario)
        if tracked.text in self._seen:
            return
        self._seen.add(tracked.text)
        trial = self._accepted(tracked, recorded)
        if trial is None and tracked.text != scenario.text:  # not all code can take a gradient
            trial = self._accepted(scenario, recorded)
        self._consider(trial, recorded)

    def replay(self, recorded: Iterable[Replay]) -> None:
        """Where a recorded call tells the mutant apart, only the assertion was missing."""
        for trial in recorded:
            self._consider(trial, trial)
            if self.is_over(spare_seconds=SEARCH_SECONDS * 2 / 3):
                return

    def vary(self, recorded: Sequence[Replay]) -> None:
        """Try one change after another to the first calls, in turn with drawn changes to any of them."""
        variations = Variations(self._task, self._ranges)
        unchanged = [(trial.scenario, trial) for trial in recorded]
        single = ((scenario, trial) for trial in recorded for scenario in variations.single(trial.scenario))
        drawn = ((variations.drawn(trial.scenario), trial) for trial in itertools.cycle(recorded))
        in_turn = (pair for pairs in itertools.zip_longest(single, drawn) for pair in pairs if pair)
        for scenario, trial in itertools.islice(itertools.chain(unchanged, in_turn), MAX_VARIATIONS):
            if self.is_over():
                return
            self._consider_variation(scenario, trial)


class _ModuleSearch:
    """The survivors of one module that this process is to find tests for."""

    def __init__(self, module: str, source: str, captured: list[str]) -> None:
        imported = importlib.import_module(module)
        self._source, self._board = source, Switchboard(imported)
        self._recorded = Recorded(imported, unpack(captured))
        self._drafts: list[Draft] = []
        self._served: dict[str, Switch] = {}  # the survivors that have a test

    def _switch_for(self, task: SearchTask, in_place: bool) -> Switch | None:
        start, end, text = task["edit"]
        mutated = self._source[:start] + text + self._source[end:]
        if in_place and (switch := self._board.by_code(mutated, task["span"])):
            return switch
        with confinement.confined(FIRST_SECONDS), contextlib.suppress(Exception):
            return self._board.by_import(mutated)
        return None

    def answer(self, task: SearchTask) -> Draft | Unwritten:
        """A test for one survivor: one that has been found already, or a new one."""
        recorded = self._recorded
        calls = recorded.calls_for(task)
        is_called = any(not call.lines.isdisjoint(task["span"]) for call in calls[:1])
        # With no call of its own, a function may still run at import, or in a backward pass.
        name = task["function"].rpartition(".")[2]
        indirect = name in ("", "backward") or len(re.findall(rf"\b{name}\b", self._source)) > 1
        if not ((is_called or indirect) and any(recorded.replays(calls))):
            return "no-call"
        if (switch := self._switch_for(task, in_place=task["in_body"] and is_called)) is None:
            return "unfinished"
        search = _SurvivorSearch(task, switch, recorded.ranges, self._board.file)
        draft = next((draft for draft in self._drafts if _kills(switch, draft, SEEDS[:6])), None)
        if draft is None:
            search.replay(recorded.replays(calls))
            if not search.is_over():
                search.vary(recorded.starting_points(calls))
            if (draft := max(search.found, key=_merit, default=None)) is None:
                if search.differed:
                    return "no-small-test"
                return "no-difference" if is_called or not name else "no-call"
            self._drafts.append(draft)
        self._served[task["id"]] = switch
        return draft

    def fewest_tests(self) -> dict[str, Draft]:
        """A test for each survivor that has one, from few of the drafts."""
        drafts, served = self._drafts, self._served
        kills = [{id for id in served if _kills(served[id], draft, SEEDS[:2])} for draft in drafts]
        chosen: dict[str, Draft] = {}
        while left := [n for n, ids in enumerate(kills) if ids - chosen.keys()]:
            best = max(left, key=lambda n: (_merit(drafts[n]), len(kills[n] - chosen.keys())))
            chosen = dict.fromkeys(sorted(kills[best]), drafts[best]) | chosen
        return chosen


def _send(mutant: str, outcome: Draft | Unwritten) -> None:
    """As soon as one survivor is done, so that a later crash loses nothing. A later answer replaces it."""
    attach(json.dumps([mutant, outcome], default=vars))


def serve(file: str) -> None:
    """The file has a module's name, its source, the captured calls and the tasks. Attach each result."""
    module, source, captured, tasks = json.loads(Path(file).read_bytes())
    search = _ModuleSearch(module, source, captured)
    confinement.install()
    for task in tasks:
        _send(task["id"], search.answer(task))
    for mutant, draft in search.fewest_tests().items():
        _send(mutant, draft)
