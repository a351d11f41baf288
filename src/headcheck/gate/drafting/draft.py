"""Try the generated mutants of a reference on its tests, and write an assignment with the best of them."""

import dataclasses
import importlib.util
import itertools
import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from headcheck.course.assignment import Assignment, assignment_from
from headcheck.course.assignment_file import FILENAME
from headcheck.course.implementations import entry_in
from headcheck.course.modules import encoded, imported_names, top_of
from headcheck.course.mutate import MutateResult, mutate
from headcheck.course.options import Options, runner_for
from headcheck.course.patches import Curated
from headcheck.course.points import function_of
from headcheck.course.snapshot import model_suite, top_level_names
from headcheck.course.subjects import subjects
from headcheck.course.verify import verify
from headcheck.engine.model import Executor, file_of
from headcheck.gate.drafting import documents
from headcheck.gate.drafting.choosing import choose, definition_of, spread
from headcheck.gate.finding.plan import Planned, plan
from headcheck.gate.project.reference import reference
from headcheck.support.errors import UsageError
from headcheck.support.files import check_writable, write_atomic
from headcheck.support.reporting import Report
from headcheck.support.reporting.blocks import Block, Code, Gap, Heading, Paragraph, Table, Verdict, plural

MAX_TRIED = 400
SHORTLIST = 5  # candidates that get every test, for each mutant that is wanted


class DraftReport(Report):
    """The report of `draft`. It has passed if an assignment was written."""

    def _holes(self) -> Iterator[Block]:
        holes = self["holes"]
        yield Heading(
            f"Holes in your tests: they pass on {len(holes)} of {plural(self['tried'], 'mutant')}", "warn"
        )
        yield Paragraph("Add a test for each change that is a real fault, and draft again.")
        for (file, function), group in itertools.groupby(
            holes, lambda hole: (hole["file"], hole["function"])
        ):
            yield from (Gap(), Paragraph(f"{function or 'the top level'} in {file}"))
            for hole in group:
                unreached = ", which no test runs" if hole["status"] == "uncovered" else ""
                yield from (Paragraph(f"line {hole['line']}{unreached}", 2), Code(hole["diff"], "diff", 4))

    def blocks(self) -> Iterator[Block]:
        if self["holes"]:
            yield from (*self._holes(), Gap())
        if self["tried"] < self["generated"]:
            yield Paragraph(
                f"Only {self['tried']} of the {self['generated']:,} generated mutants were tried."
            )
        if not self:
            yield Verdict(False, "no generated mutant is killed by an assertion, so nothing was written")
            return
        yield Heading(f"Drafted {plural(len(self['mutants']), 'mutant')}")
        yield Table(
            ("mutant", "title", "killed by"), [(m["id"], m["title"], m["killed_by"]) for m in self["mutants"]]
        )
        if self["without_mutant"]:
            yield Paragraph(f"No mutant was drafted for: {', '.join(self['without_mutant'])}.")
        yield from (
            Gap(),
            Paragraph(f"Wrote {self['path']} and its mutants. Edit their titles and symptoms."),
        )
        yield Code(f"Next: {self['next']}")


def _module_under_test(place: Path, tests: Path) -> str:
    """The name by which the tests import the reference."""
    files = model_suite(tests, "", False).files
    sources = (data.decode() for name, data in files.items() if name.endswith(".py"))
    tops = sorted({top_of(name) for source in sources for name in imported_names(source)})
    if (own := place.resolve().stem) in tops:
        return own
    inside = [name for name in tops if place.is_dir() and entry_in(place, name)]
    unknown = [
        name for name in tops if name not in top_level_names(files) and not importlib.util.find_spec(name)
    ]
    if inside or len(unknown) == 1:
        return (inside or unknown)[0]
    raise UsageError(f"{tests}: it is not clear by which name these tests import {place}: give --module")


def bare_assignment(place: Path, tests: Path, folder: Path, module: str | None) -> Assignment:
    """The assignment of a reference and its tests, with no mutants yet. Refuses to replace one."""
    if missing := [path for path in (place, tests) if not path.exists()]:
        raise UsageError(f"{missing[0]}: no such file or folder")
    if place.is_file() and place.suffix != ".py":
        raise UsageError(f"{place}: a reference is a .py file or a package")
    if module is not None and not (module.isidentifier() and module.isascii()):
        raise UsageError(f"--module: {module!r} is not the name of a top-level module")
    if taken := [path for path in (folder / FILENAME, folder / "mutants") if os.path.lexists(path)]:
        raise UsageError(f"{taken[0]} is already there: move it away, or choose another folder with --out")
    check_writable(folder / FILENAME)
    place = place.parent if place.name == "__init__.py" else place
    lists = ("files", "mutants", "decoys", "held_out.mutants", "held_out.decoys")
    settings = {
        "module": module or _module_under_test(place, tests),
        "reference": place.resolve(),
        "properties": tests.resolve(),
    }
    return assignment_from(settings | {key: [] for key in lists}, folder / FILENAME)


def _grade(
    assignment: Assignment, mutants: list[Planned], executor: Executor, options: Options
) -> MutateResult:
    curated = tuple(Curated(m.id, m.module, m.mutant.edits, m.id) for m in mutants)
    result = mutate(dataclasses.replace(assignment, mutants=curated), executor, options)
    if result.problem:
        raise UsageError(f"{assignment.properties}: {result.problem}")
    return result


def _require_passing(assignment: Assignment, executor: Executor, options: Options) -> None:
    result = verify(assignment, executor, options, encoded(assignment.files))
    failures = (f"{found.name}: {found.reason}" for found in result.properties if not found.passed)
    if fault := result.problem or next(failures, None):
        raise UsageError(f"{assignment.reference_path}: the tests must pass on it first, but {fault}")


def _closest(killers: list[str], mutant: Planned, assignment: Assignment) -> str:
    """The killer that best describes the fault: one about the mutant's own function, if there is any."""
    about = subjects(assignment)
    return min(
        killers, key=lambda test: about.get((file_of(test), function_of(test))) != definition_of(mutant)
    )


def draft(assignment: Assignment, executor: Executor, options: Options, count: int) -> DraftReport:
    """Write the assignment's file, and at most `count` mutants beside it."""
    _require_passing(assignment, executor, options)
    options.progress.stage("Generating mutants")
    runner = runner_for(assignment, executor, options, assignment.suite)
    planned = plan(reference(assignment, runner, own=True), options.cache)
    sample = {mutant.id for mutant in spread(planned, MAX_TRIED, options.seed)}
    tried = [mutant for mutant in planned if mutant.id in sample]
    verdicts = {m.id: verdict for m, verdict in _grade(assignment, tried, executor, options).verdicts}
    # A mutant that crashes is killed by any call, and so says nothing of a student's assertions.
    asserted = [m for m in tried if verdicts[m.id].status == "killed" and not verdicts[m.id].crash]
    shortlist = spread(asserted, SHORTLIST * count, options.seed)
    matrix = _grade(assignment, shortlist, executor, dataclasses.replace(options, matrix=True)).matrix
    chosen = {
        f"m{number:02}": mutant for number, mutant in enumerate(choose(shortlist, matrix or {}, count), 1)
    }
    killers = {name: _closest((matrix or {})[m.id], m, assignment) for name, m in chosen.items()}
    if chosen:
        _write(assignment, chosen, killers, executor, options)

    covered = set(map(definition_of, chosen.values()))
    holes = [m for m in tried if verdicts[m.id].status in ("survived", "uncovered")]
    return DraftReport(
        {
            "format": "headcheck.draft",
            "version": 1,
            "passed": bool(chosen),
            "path": os.path.relpath(assignment.path),
            "module": assignment.module,
            "generated": len(planned),
            "tried": len(tried),
            "mutants": [
                {
                    "id": name,
                    "title": documents.title_of(mutant),
                    "killed_by": killers[name],
                    "diff": mutant.diff(),
                }
                for name, mutant in chosen.items()
            ],
            "without_mutant": [
                n for n in dict.fromkeys(map(definition_of, planned)) if n and n not in covered
            ],
            "holes": [
                {
                    "file": m.file,
                    "line": m.lines[0],
                    "function": m.candidate.function,
                    "status": verdicts[m.id].status,
                    "diff": m.diff(),
                }
                for m in holes
            ],
            "next": shlex.join(["headcheck", "assignment", os.path.relpath(assignment.path)]),
        }
    )


def _write(
    assignment: Assignment,
    chosen: dict[str, Planned],
    killers: dict[str, str],
    executor: Executor,
    options: Options,
) -> None:
    """The assignment.toml is written last, so that it never names mutants that are not there."""
    on_stubs = verify(
        assignment, executor, options, encoded(assignment.stubs), "the stubs", student=True
    ).properties
    folder, paths = assignment.path.parent, assignment.bound({path: path for path in assignment.files})
    for name, mutant in chosen.items():
        sentence = assignment.sentences.get((file_of(killers[name]), function_of(killers[name])), "")
        file = paths[mutant.module] if len(paths) > 1 else None
        write_atomic(folder / "mutants" / f"{name}.toml", documents.mutant_file(mutant, sentence, file))
    write_atomic(assignment.path, documents.assignment_file(assignment, on_stubs, folder))
