"""Put a student's files into a run, so that tests meet the code that the run chose and no other."""

import dataclasses
from collections.abc import Mapping
from pathlib import PurePosixPath

from headcheck.course.assignment import Assignment
from headcheck.course.handin.syntax import tree_of
from headcheck.course.modules import defined_names, entry_path, module_name, top_of
from headcheck.course.snapshot import alias_source, is_part_of_package, is_test_file, top_level_names
from headcheck.engine.model import HELPER, SOLUTION, CodeUnderTest, Suite


def with_solution(
    assignment: Assignment, suite: Suite, solution: Mapping[str, bytes]
) -> tuple[Suite, CodeUnderTest]:
    """The suite's tree with an implementation in it, and that implementation as the code under test.

    A helper that has the name of one of the suite's modules runs under another, and each side gets its own.
    """
    shared, taken = (assignment.module, *assignment.siblings), top_level_names(suite.files)
    code = [path for path in solution if path.endswith(".py")]
    folders = {path.partition("/")[0] for path in code if "/" in path}
    files = {f"{name}/__init__.py": b"" for name in folders if f"{name}.py" not in solution} | dict(solution)
    tops = {top_of(module_name(path)) for path in code}
    paths = {
        name if name in shared else HELPER + name: f"{SOLUTION}/{entry_path(files, name)}"
        for name in sorted(tops)
        if name in shared or name in taken
    }
    tree = {**suite.files, **{f"{SOLUTION}/{name}": data for name, data in files.items()}}
    forwarders = assignment.forwarders({module_name(path): None for path in files})
    return (
        dataclasses.replace(suite, files=tree, import_roots=(*suite.import_roots, SOLUTION)),
        CodeUnderTest(forwarders, paths, blocks=assignment.blocks, entry=assignment.module),
    )


def in_repository(
    assignment: Assignment, suite: Suite, solution: Mapping[str, bytes] | None, concealed: bool
) -> tuple[Suite, CodeUnderTest]:
    """A repository's tree with one version of the student's files, and that as the code under test.

    Without a `solution` it is the reference, which is `concealed` from a student's tests by having no files.
    """
    assert assignment.repository is not None
    layout, subject = assignment.repository.layout, assignment.subject
    if solution is not None:
        student_files = tuple(path for path in solution if not is_test_file(path))
        tree = dataclasses.replace(suite, files={**suite.files, **solution})
        return tree, CodeUnderTest(
            {}, student_files=student_files or layout.student_files, uninstalled=tuple(subject.modules)
        )
    if concealed:  # its data stays. A module beside the tests may need those before pytest has found them
        data = {path: content for path, content in assignment.work().items() if not path.endswith(".py")}
        roots = assignment.suite.import_roots
        if f"{layout.tests}/__init__.py" not in suite.files:
            roots += (layout.tests,)
        return dataclasses.replace(suite, files={**suite.files, **data}, import_roots=roots), subject
    paths = {module_name(file): assignment.on_disk(file) for file in assignment.files}
    return dataclasses.replace(suite, files={**suite.files, **assignment.work()}), CodeUnderTest(
        subject.modules, paths
    )


def _defines_any(data: bytes, names: tuple[str, ...]) -> bool:
    tree = tree_of(data.decode())
    return tree is None or not {*names}.isdisjoint(defined_names(tree))  # no test could import a broken one


def _stands_for(path: PurePosixPath, suite: Suite, assignment: Assignment) -> str | None:
    """The module under test that a file of the student's is their own version of."""
    for depth, folder in enumerate(path.parts[:-1]):
        inside = "/".join(path.parts[depth:])
        if folder in (assignment.module, *assignment.siblings) and is_part_of_package(inside):
            if (name := module_name(inside)) in assignment.public_modules:
                return name
            if path.name != "__init__.py" and _defines_any(suite.files[str(path)], assignment.public):
                return assignment.module
    return path.stem if path.stem in assignment.siblings else None


def without_own_code(assignment: Assignment, suite: Suite) -> Suite:
    """The suite with each module of the student's implementation standing for the one under test."""
    found = {p: _stands_for(PurePosixPath(p), suite, assignment) for p in suite.files if p.endswith(".py")}
    aliases = {path: alias_source(name) for path, name in found.items() if name}
    return dataclasses.replace(suite, files={**suite.files, **aliases}) if aliases else suite
