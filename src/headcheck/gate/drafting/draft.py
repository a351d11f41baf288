"""Try generated mutants of a reference on its tests, and write an assignment with the best of them."""

import dataclasses
import os
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from headcheck.course.assignment import Assignment
from headcheck.course.modules import encoded
from headcheck.course.options import Options, runner_for
from headcheck.course.points import function_of
from headcheck.course.subjects import subjects
from headcheck.course.verify import verify
from headcheck.engine.model import Executor, Outcome, Plan, file_of
from headcheck.engine.parallel import thread_map
from headcheck.engine.runner import Runner
from headcheck.engine.validation import Validation, validate
from headcheck.gate.drafting import documents
from headcheck.gate.drafting.choosing import choose, definition_of, spread
from headcheck.gate.finding.plan import Planned, plan
from headcheck.gate.project.reference import reference
from headcheck.support.errors import UsageError
from headcheck.support.files import write_atomic
from headcheck.support.names import listed
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Code, Gap, Heading, Paragraph, Table, plural

TRIES = 6  # for each mutant that is wanted; few tests can tell only few apart
TEST_SECONDS = 3  # a mutant gets the likeliest of the tests that reach it, up to this time on the reference
MOST_HOLES = 3  # functions that are named


class DraftReport(Report):
    """The report of `draft`."""

    def blocks(self) -> Iterator[Block]:
        if self["student_files"]:
            yield Paragraph(f"A repository, of which students hand in: {', '.join(self['student_files'])}.")
        yield Heading(f"Drafted {plural(len(self['mutants']), 'mutant')}")
        if self["mutants"]:
            rows = [(m["id"], m["title"], m["killed_by"].partition("::")[2][:50]) for m in self["mutants"]]
            yield Table(("mutant", "title", "killed by"), rows)
        if self["tried"] < self["generated"]:
            stopped = ", until --time-budget ran out" if self["out_of_time"] else ""
            yield Paragraph(
                f"Tried {self['tried']} of the {self['generated']:,} mutants that tests run{stopped}."
            )
        if self["mutants"] and self["without_mutant"]:
            yield Paragraph(f"No mutant was drafted for: {listed(self['without_mutant'])}.")
        for status, lead in (
            ("survived", "Your tests pass on changes to"),
            ("uncovered", "No test runs parts of"),
        ):
            holes = [hole for hole in self["holes"] if hole["status"] == status]
            first = {hole["function"]: f"{hole['file']}:{hole['line']}" for hole in reversed(holes)}
            counts = Counter(hole["function"] for hole in holes).most_common()
            if places := [f"{name or 'the top level'} ({first[name]})" for name, _ in counts]:
                yield Paragraph(f"{lead} {listed(places, MOST_HOLES)}. --json has each.")
        edit = " and its mutants. Edit their titles and symptoms" if self["mutants"] else ""
        yield from (Gap(), Paragraph(f"Wrote {self['path']}{edit}."), Code(f"Next: {self['next']}"))


def _passing(forms: list[Assignment], executor: Executor, options: Options) -> Assignment:
    """The first form in which the tests pass on the reference."""
    for form in forms:
        result = verify(form, executor, options, form.work())
        failures = (f"{found.name}: {found.reason}" for found in result.properties if not found.passed)
        if not (fault := result.problem or next(failures, None)):
            return form
    raise UsageError(f"{forms[0].reference_path}: the tests must pass on it first, but {fault}")


def _candidates(
    assignment: Assignment, runner: Runner, validation: Validation, sources: list[Path], options: Options
) -> tuple[list[Planned], list[Planned]]:
    """The mutants of the lines that tests run, in the order in which to try them; and the others."""
    target = reference(assignment, runner, own=True)
    places = {name: (target.root / file).resolve() for name, file in target.mutated.items()}
    wanted = [name for name, place in places.items() if not place.name.startswith("adapter")] or list(places)
    if sources:
        wanted = []
    for source in sources:
        if not (inside := [name for name, place in places.items() if place.is_relative_to(source.resolve())]):
            raise UsageError(f"--source {source}: it has none of the solution's code that the tests import")
        wanted += inside
    reach = {probe for outcome in validation.tests.values() for probe in outcome.reach}
    entered = [name for name in wanted if not reach.isdisjoint(runner.probes.modules[name].numbers.values())]
    planned = plan(
        dataclasses.replace(target, mutated={name: target.mutated[name] for name in entered}), options.cache
    )
    run = {mutant.id for mutant in planned if not reach.isdisjoint(runner.probes.site(mutant.mutant).probes)}
    return spread([m for m in planned if m.id in run], options.seed), [m for m in planned if m.id not in run]


def _failures(mutant: Planned, runner: Runner, validation: Validation) -> list[Outcome]:
    """How the tests that reach a mutant fail on it."""
    tests, seconds = [], 0.0
    for test in validation.reaching(runner.probes.site(mutant.mutant)):
        if seconds < TEST_SECONDS:
            tests.append(test)
            seconds += validation.tests[test].seconds
    order, limits = Plan(select=tuple(tests), explain=True), validation.limits(runner.limits)
    try:
        record = runner.sweep(runner.variant(mutant.mutant), order, limits, max_hangs=1)
    except SyntaxError:
        return [Outcome("", "crashed")]
    return [outcome for outcome in record.outcomes if outcome.bad]


def _best(
    tried: list[tuple[Planned, list[Outcome]]], assignment: Assignment, count: int
) -> dict[str, tuple[Planned, Outcome]]:
    """The chosen mutants by their new ids, each with the failure that best describes it."""
    # A mutant that crashes is killed by any call, and so says nothing of a student's assertions.
    asserted = {
        m.id: failures for m, failures in tried if failures and all(each.assertion for each in failures)
    }
    killers = {name: [failure.id for failure in failures] for name, failures in asserted.items()}
    chosen = choose([m for m, _ in tried if m.id in asserted], killers, count)
    about, best = subjects(assignment), {}
    for number, mutant in enumerate(chosen, 1):
        failures = asserted[mutant.id]
        own = [
            each
            for each in failures
            if about.get((file_of(each.id), function_of(each.id))) == definition_of(mutant)
        ]
        best[f"m{number:02}"] = mutant, (own or failures)[0]
    return best


def draft(
    forms: list[Assignment],
    executor: Executor,
    options: Options,
    count: int,
    sources: list[Path],
    budget: float,
) -> DraftReport:
    """Write the assignment's file, and at most `count` mutants beside it."""
    assignment = _passing(forms, executor, options)
    runner = runner_for(assignment, executor, options, assignment.suite)
    validation = validate(runner, repeats=0)
    candidates, unrun = list[Planned](), list[Planned]()
    if count:
        options.progress.stage("Generating mutants")
        candidates, unrun = _candidates(assignment, runner, validation, sources, options)
    sample, end = candidates[: TRIES * min(count, len(validation.valid) + 3)], time.monotonic() + budget

    def attempt(mutant: Planned) -> tuple[Planned, list[Outcome]] | None:
        found = (mutant, _failures(mutant, runner, validation)) if time.monotonic() < end else None
        options.progress.step()
        return found

    options.progress.stage("Trying mutants", len(sample))
    tried = list(filter(None, thread_map(attempt, sample, executor.slots)))
    chosen = _best(tried, assignment, count)

    on_stubs = verify(
        assignment, executor, options, encoded(assignment.stubs), "the stubs", student=True
    ).properties
    paths = assignment.bound({path: path for path in assignment.files})
    for name, (mutant, failure) in chosen.items():
        sentence = assignment.sentences.get((file_of(failure.id), function_of(failure.id)), "")
        file = paths[mutant.module] if len(paths) > 1 else None
        text = documents.mutant_file(mutant, documents.symptom_of(mutant, failure, sentence), file)
        write_atomic(assignment.path.parent / "mutants" / f"{name}.toml", text)
    seconds = [outcome.seconds for outcome in validation.tests.values()]
    # This is written last, so that it never names mutants that are not there.
    write_atomic(assignment.path, documents.assignment_file(assignment, on_stubs, bool(chosen), seconds))

    covered, path = {definition_of(mutant) for mutant, _ in chosen.values()}, os.path.relpath(assignment.path)
    holes = [(m, "survived") for m, failures in tried if not failures] + [(m, "uncovered") for m in unrun]
    return DraftReport(
        {
            "format": "headcheck.draft",
            "version": 1,
            "passed": True,
            "path": path,
            "module": assignment.module,
            "student_files": list(assignment.repository.layout.student_files)
            if assignment.repository
            else None,
            "generated": len(candidates),
            "tried": len(tried),
            "out_of_time": len(tried) < len(sample),
            "mutants": [
                {
                    "id": name,
                    "title": documents.title_of(m),
                    "killed_by": validation.name(failure.id),
                    "diff": m.diff(),
                }
                for name, (m, failure) in chosen.items()
            ],
            "without_mutant": sorted(set(map(definition_of, candidates)) - covered - {""}),
            "holes": [
                {
                    "file": m.file,
                    "line": m.lines[0],
                    "function": m.candidate.function,
                    "status": status,
                    "diff": m.diff(),
                }
                for m, status in holes
            ],
            "next": shlex.join(["headcheck", "assignment", path]),
        }
    )
