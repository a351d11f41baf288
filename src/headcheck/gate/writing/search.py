"""Find, for each survivor of one module, a small test that passes on the original and fails on the mutant.

This runs the user's code on new inputs, so the judge starts it inside the sandbox. The order is: the tests
already found, the recorded calls, and then Hypothesis's variations of those.
"""

import contextlib
import dataclasses
import importlib
import inspect
import itertools
import json
import math
import random
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import hypothesis
from hypothesis.errors import NoSuchExample

from headcheck.engine.child.attachments import attach
from headcheck.gate.explaining.calls import Change, changes
from headcheck.gate.reporting.report import Unwritten
from headcheck.gate.writing import confinement, invariances
from headcheck.gate.writing.assertions import is_public, pins
from headcheck.gate.writing.capture import Captured, unpack
from headcheck.gate.writing.drafts import Draft
from headcheck.gate.writing.orders import SearchBatch, SearchResult, SearchTask
from headcheck.gate.writing.scenario import Scenario
from headcheck.gate.writing.shrinking import shrink
from headcheck.gate.writing.switching import Switch, Switchboard
from headcheck.gate.writing.trial import Replay, passes, run_scenario
from headcheck.gate.writing.variations import (
    arrays_in,
    nudged,
    variations,
    with_a_default,
    with_dtype,
    with_gradients,
    with_new_elements,
)

SEARCH_SECONDS = 2.5  # of CPU time for each survivor, before shrinking
MAX_EXAMPLES = 600
FIRST_TURN = 25  # recorded scenarios of one kind that are replayed before those of the next
MAX_VARIED = 12  # recorded scenarios that are varied for one survivor
MAX_REFUSALS = 4  # trials that may run out of time, for one survivor
TRIAL_SECONDS, FIRST_TRIAL_SECONDS = 0.25, 10.0  # a first call may have much to import
MAX_YIELDED = 20
CONFIRMATIONS = 3  # other inputs on which the original must have an invariance
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")


def _consuming(trial: Replay) -> Scenario:
    """The scenario, made to run its coroutine or to list its iterator if it returns one."""
    scenario, result = trial.scenario, trial.namespace.get("result")
    if inspect.iscoroutine(result):
        result.close()
        return dataclasses.replace(scenario, consume="asyncio.run({})", consume_imports=("import asyncio",))
    if isinstance(result, Iterator) and not scenario.function.endswith(_CONSTRUCTORS):
        first = f"list(itertools.islice({{}}, {MAX_YIELDED}))"
        capped = dataclasses.replace(scenario, consume=first, consume_imports=("import itertools",))
        items = run_scenario(capped, FIRST_TRIAL_SECONDS).namespace.get("result", ())
        return capped if len(items) == MAX_YIELDED else dataclasses.replace(scenario, consume="list({})")
    return scenario


class _Originals:
    """The recorded scenarios of a module, and what the original does on each."""

    def __init__(self, captured: Sequence[Captured]) -> None:
        self._captured = captured
        self._trials: dict[int, Replay | None] = {}

    def _trial(self, position: int) -> Replay | None:
        if position not in self._trials:
            trial = run_scenario(self._captured[position].scenario, FIRST_TRIAL_SECONDS)
            if not trial.effects.refused:  # the second run is the one that is timed
                trial = run_scenario(_consuming(trial), FIRST_TRIAL_SECONDS)
            self._trials[position] = trial if trial.reached_call and not trial.effects.refused else None
        return self._trials[position]

    def positions(self, order: SearchTask) -> list[int]:
        """The scenarios that may run the mutant: first the public ones, and those seen to reach it."""
        edited, span = (set(range(first, last + 1)) for first, last in (order["lines"], order["span"]))
        owner, _, name = order["function"].rpartition(".")

        def is_relevant(found: Captured) -> bool:
            built = name in _CONSTRUCTORS and f"{owner}(" in found.scenario.text
            return built or not span.isdisjoint(found.lines)

        def rank(position: int) -> tuple[bool, bool, bool, int]:
            scenario, lines = self._captured[position].scenario, self._captured[position].lines
            indirect = scenario.function != order["function"]
            return scenario.is_private, edited.isdisjoint(lines), indirect, len(scenario.text)

        return sorted((n for n, found in enumerate(self._captured) if is_relevant(found)), key=rank)

    def everything(self) -> list[int]:
        """Every scenario, taking turns among the functions."""
        turns: dict[str, Iterator[int]] = {}
        scenarios = [found.scenario for found in self._captured]
        ranks = [(s.is_private, next(turns.setdefault(s.function, itertools.count()))) for s in scenarios]
        return sorted(range(len(scenarios)), key=ranks.__getitem__)

    def trials(self, positions: Iterable[int]) -> Iterator[Replay]:
        return filter(None, map(self._trial, positions))

    def in_turns(self, positions: Sequence[int], function: str) -> list[int]:
        """The same scenarios, with some calls of `function` itself before the bulk of its callers."""
        own = [n for n in positions if self._captured[n].scenario.function == function]
        public = [n for n in positions if not self._captured[n].scenario.is_private]
        return list(
            dict.fromkeys([*self.diverse(public)[:FIRST_TURN], *self.diverse(own)[:FIRST_TURN], *positions])
        )

    def diverse(self, positions: Sequence[int]) -> list[int]:
        """The same scenarios, taking turns among the routes through the code."""
        turns: dict[object, Iterator[int]] = {}
        ranks = {n: next(turns.setdefault(self._captured[n].lines, itertools.count())) for n in positions}
        return sorted(positions, key=ranks.__getitem__)


class _SurvivorSearch:
    """The search for one survivor."""

    def __init__(self, switch: Switch, constants: Sequence[float]) -> None:
        self._switch, self._constants = switch, constants
        self._deadline = time.process_time() + SEARCH_SECONDS
        self._refusals = 0
        self._seen: set[str] = set()
        self.best: Draft | None = None
        self._settled = False  # `best` needs no bettering
        self.differed = False

    @property
    def is_over(self) -> bool:
        return self._settled or self._refusals >= MAX_REFUSALS or time.process_time() > self._deadline

    def kills(self, draft: Draft, seconds: float = 4 * TRIAL_SECONDS) -> bool:
        with self._switch.on():
            return passes(draft, seconds) is False

    def _separates(self, draft: Draft) -> bool:
        return self.kills(draft) and bool(passes(draft, 4 * TRIAL_SECONDS))

    def _accepted(self, scenario: Scenario, recorded: Replay) -> Replay | None:
        """The original's trial, unless the input is one that the original plainly is not meant for."""
        trial = run_scenario(scenario, TRIAL_SECONDS + 10 * recorded.seconds)
        self._refusals += trial.effects.refused
        if trial.effects.refused or not trial.reached_call:
            return None
        if trial.error:
            return trial if trial.raised_on_purpose else None
        if trial.is_finite or not recorded.is_finite:
            return trial
        # NumPy warns of a NaN that it makes, so one that comes quietly was meant. torch never warns.
        warned = any(warning.category is RuntimeWarning for warning in trial.effects.warned)
        return None if warned or re.search(r"torch\.|float\(", scenario.text) else trial

    def _contrast(self, original: Replay | None) -> list[Change]:
        if original is None:
            return []
        with self._switch.on():
            mutant = run_scenario(original.scenario, TRIAL_SECONDS + 10 * original.seconds)
        self._refusals += mutant.effects.refused
        if mutant.effects.refused:
            return []
        return [change for change in changes(original.call, mutant.call) if change.difference.is_real]

    def _is_rounding(self, original: Replay, differing: list[Change]) -> bool:
        """Whether a gap between floats is luck: it goes with a nudge of the inputs, or in float64."""
        found = [change.difference for change in differing]
        if not (
            found and all(difference.precision and math.isfinite(difference.gap) for difference in found)
        ):
            return False
        near = nudged(original.scenario, self._constants)
        if near.text != original.scenario.text:
            trial = self._accepted(near, original)
            if trial and not trial.error and not self._contrast(trial):
                return True
        if original.precision == "float64":
            return False
        precise = run_scenario(
            with_dtype(original.scenario, "float64"), TRIAL_SECONDS + 10 * original.seconds
        )
        if precise.error or precise.effects.refused:  # as with float32 weights
            return all(each.gap < 0.01 * abs(float(each.original)) for each in found)
        gaps = [change.difference.gap or math.inf for change in self._contrast(precise)]
        return max(gaps, default=0) < max(each.gap for each in found) / 10

    def _pin(self, original: Replay | None, public: bool) -> Draft | None:
        differing = self._contrast(original)
        if not (original and differing) or (public and not any(map(is_public, differing))):
            return None
        if self._is_rounding(original, differing):
            return None
        changed = any(change.part == "state" for change in differing)
        unchanged = invariances.arguments_left_alone(original) if changed else ()
        return next(filter(self._separates, itertools.chain(unchanged, pins(original, differing))), None)

    def _invariance(self, witness: Replay, recorded: Replay, path: str) -> Draft | None:
        """A relation that the original has on this input and on others, and that the mutant breaks."""

        def relations(scenario: Scenario) -> dict[str, Draft]:
            trial = self._accepted(scenario, recorded)
            return invariances.relations(trial, path) if trial else {}

        scenarios = [
            witness.scenario,
            *(with_new_elements(witness.scenario, n) for n in range(CONFIRMATIONS)),
        ]
        trials = [self._accepted(scenario, recorded) for scenario in scenarios]
        if len({trial.leaves.get(path) for trial in trials if trial}) < 2:  # a constant has every invariance
            return None
        offers = [invariances.relations(trial, path) if trial else {} for trial in trials]
        for claim in offers[-1]:
            drafts = [(s, offer[claim]) for s, offer in zip(scenarios, offers, strict=True) if claim in offer]
            if len(drafts) < CONFIRMATIONS or not all(passes(d, 4 * TRIAL_SECONDS) for _, d in drafts[::-1]):
                continue

            def breaks(scenario: Scenario, claim: str = claim) -> bool:
                draft = relations(scenario).get(claim)
                return draft is not None and self._separates(draft)

            if broken := next((scenario for scenario, draft in drafts if self.kills(draft)), None):
                return relations(shrink(broken, breaks)).get(claim)
        return None

    def _shrunk_pin(self, witness: Replay, recorded: Replay, first: Draft, public: bool) -> Draft:
        drafts = {witness.scenario.text: first}

        def holds(scenario: Scenario) -> bool:
            if time.process_time() > self._deadline + SEARCH_SECONDS or self._refusals > 2 * MAX_REFUSALS:
                return False
            draft = self._pin(self._accepted(scenario, recorded), public)
            if draft and (draft.name, draft.style) == (first.name, first.style):
                drafts[scenario.text] = draft
            return scenario.text in drafts

        return drafts[shrink(witness.scenario, holds).text]

    def consider(self, original: Replay | None, recorded: Replay) -> None:
        """If the mutant differs on this trial's input, draft a test from it."""
        differing = self._contrast(original)
        if not (original and differing) or (self.best and not any(map(is_public, differing))):
            return
        # A difference that the original shows against itself, such as a clock's, gives no test that passes.
        if not (first := self._pin(original, any(map(is_public, differing)))):
            return
        self.differed = True
        path = next(
            (c.path for c in differing if c.part == "result" and c.difference.aspect == "value"), "result"
        )
        relation = None
        if first.style == "pin" and arrays_in(original.scenario) and not original.effects.warned:
            relation = self._invariance(original, recorded, path)
        if not (relation and relation.is_small):
            relation = self._shrunk_pin(original, recorded, first, any(map(is_public, differing)))
        if relation.is_small and all(
            passes(relation, FIRST_TRIAL_SECONDS, seed, dateless=True) for seed in (2, 3)
        ):
            self.best, self._settled = relation, any(map(is_public, differing))

    def _consider_variation(self, scenario: Scenario, recorded: Replay) -> None:
        tracked = with_gradients(scenario)
        if tracked.text in self._seen:
            return
        self._seen.add(tracked.text)
        trial = self._accepted(tracked, recorded)
        if trial is None and tracked.text != scenario.text:  # not all code can take a gradient
            trial = self._accepted(scenario, recorded)
        self.consider(trial, recorded)

    def replay(self, recorded: Iterable[Replay]) -> None:
        """Where a recorded call tells the mutant apart, only the assertion was missing."""
        for trial in recorded:
            self.consider(trial, trial)
            if (
                self.is_over or time.process_time() > self._deadline - SEARCH_SECONDS / 2
            ):  # the rest is to vary
                return

    def vary(self, recorded: Sequence[Replay]) -> None:
        def ends_the_search(variation: tuple[int, Scenario]) -> bool:
            if not self.is_over:
                self._consider_variation(variation[1], recorded[variation[0]])
            return self.is_over

        for position, trial in enumerate(recorded):
            for scenario in (trial.scenario, *with_a_default(trial.scenario)):
                ends_the_search((position, scenario))
        if recorded and not self.is_over:
            settings = hypothesis.settings(
                max_examples=MAX_EXAMPLES,
                database=None,
                phases=[hypothesis.Phase.generate],
                verbosity=hypothesis.Verbosity.quiet,
            )
            strategy = variations([trial.scenario for trial in recorded], self._constants)
            with contextlib.suppress(NoSuchExample):
                hypothesis.find(strategy, ends_the_search, settings=settings, random=random.Random(0))


def _switch_for(order: SearchTask, source: str, board: Switchboard, in_place: bool) -> Switch | None:
    mutated = source[: order["start"]] + order["text"] + source[order["end"] :]
    first, last = order["span"]
    if in_place and (switch := board.by_code(mutated, range(first, last + 1))).codes:
        return switch
    with confinement.confined(FIRST_TRIAL_SECONDS), contextlib.suppress(Exception):
        return board.by_import(mutated)
    return None


def _answer(
    order: SearchTask, source: str, originals: _Originals, board: Switchboard, found: list[Draft]
) -> Draft | Unwritten:
    """A test for one survivor: one of those `found`, or a new one, which joins them."""
    reaching = originals.positions(order)
    # With no call of its own, a function may still run at import, in a backward pass, or on another input.
    name = order["function"].rpartition(".")[2]
    indirect = name in ("", "backward") or len(re.findall(rf"\b{name}\b", source)) > 1
    positions = reaching or (originals.everything() if indirect else [])
    if next(originals.trials(positions), None) is None:
        return "no-call"
    switch = _switch_for(order, source, board, in_place=order["in_body"] and bool(reaching))
    if switch is None:
        return "unfinished"
    search = _SurvivorSearch(switch, order["constants"])
    if shared := next(filter(search.kills, reversed(found)), None):
        return shared
    search.replay(originals.trials(originals.in_turns(positions, order["function"])))
    if not search.is_over:
        varied = list(itertools.islice(originals.trials(originals.diverse(positions)), MAX_VARIED))
        search.vary(varied)
    if search.best:
        found.append(search.best)
        return search.best
    return "no-small-test" if search.differed else "no-difference" if reaching or not name else "no-call"


def serve(orders_file: str, captured_file: str) -> None:
    """Search for each survivor of a `SearchBatch`, and attach its `SearchResult` to the run."""
    orders: SearchBatch = json.loads(Path(orders_file).read_bytes())
    board = Switchboard(importlib.import_module(orders["module"]))
    originals = _Originals(unpack(Path(captured_file).read_text().split()))
    confinement.install()
    found: list[Draft] = []
    for order in orders["survivors"]:
        start = time.process_time()
        outcome = _answer(order, orders["source"], originals, board, found)
        answer: SearchResult = {
            "id": order["id"],
            "draft": vars(outcome) if isinstance(outcome, Draft) else None,
            "reason": None if isinstance(outcome, Draft) else outcome,
            "seconds": time.process_time() - start,
        }
        attach(json.dumps(answer))
