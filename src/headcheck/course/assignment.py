"""An assignment, built from its assignment.toml. The built-in ones use the same file as an instructor's."""

import ast
import copy
import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from headcheck.course import modules
from headcheck.course.assignment_file import find, id_of, settings_of
from headcheck.course.handin.syntax import parsed
from headcheck.course.implementations import (
    Implementation,
    entry_at,
    entry_in,
    read_implementation,
    read_student_files,
)
from headcheck.course.modules import Files, Imported, bound_name, module_name, top_of
from headcheck.course.patches import Curated, read_mutant
from headcheck.course.points import Points, check_parts, read_points
from headcheck.course.repository import Repository, layout_of, read_repository
from headcheck.course.screening import sentences
from headcheck.course.snapshot import is_test_file, model_suite, top_level_names
from headcheck.course.stubs import stub_files
from headcheck.engine.cache import digest
from headcheck.engine.model import CodeUnderTest, Limits, Suite
from headcheck.engine.preloading import heavy_imports
from headcheck.support.errors import UsageError
from headcheck.support.files import read_bytes, read_source
from headcheck.support.imports import imported_names
from headcheck.support.trees import is_under

HINT_LEVELS = ("none", "function", "symptom", "witness")
HELD_OUT = "held-out"  # the folder of the held-out properties, in the tree of the others


@dataclass(frozen=True)
class Assignment:
    """A reference, its properties, mutants and decoys, and the rules by which work is graded."""

    name: str
    module: str
    path: Path
    reference_path: Path  # a file, or a package's folder
    files: Files  # the reference's sources, by path
    properties: Path  # the model suite
    independent: bool
    contract: Path | None
    example: Path | None
    mutants: tuple[Curated, ...]
    decoys: Mapping[str, Files]  # by name
    held_out_decoys: frozenset[str]
    threshold: float
    hint_level: str
    most_hints: str  # the highest level that a student may ask for
    diff: bool  # may a student who has passed see the reference?
    points: Points
    blocks: str | None
    importable: tuple[str, ...]  # of headcheck
    allowed: tuple[str, ...] | None  # other modules; None allows all
    preload: tuple[str, ...]
    limits: Limits
    answers: tuple[Path, ...]  # every file that it was read from, except those that students are given
    siblings: tuple[str, ...] = ()  # top-level modules that tests import besides `module`
    helpers: tuple[Path, ...] = ()  # the answers that are helper modules, which the properties may use too
    held_out_properties: Path | None = None
    banned: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()  # of the environment, by name and value
    first: tuple[str, ...] = ()  # patterns for the properties whose failures are shown first
    server: Mapping[str, int] | None = None  # in a students' kit: how much of each kind it leaves out
    repository: Repository | None = None  # with `student_files`

    @property
    def reference(self) -> str:
        """The source that `import module` runs."""
        return self.files[modules.entry_path(self.files, self.module)]

    @cached_property
    def stubs(self) -> Files:
        """A student's starting code, by path."""
        return stub_files(self.files, self.public_modules)

    @cached_property
    def example_text(self) -> str:
        """The test file that students start from, or nothing."""
        return read_source(self.example) if self.example else ""

    @property
    def handed_in_as(self) -> str:
        """What messages call a student's implementation."""
        return self.module if self.is_package else f"{self.module}.py"

    @property
    def is_package(self) -> bool:
        """Whether the reference is a package."""
        return f"{self.module}/__init__.py" in self.files

    def with_mutants(self, mutants: Iterable[Curated]) -> "Assignment":
        """The same with only some of its mutants. It keeps its fingerprint, and what it has read."""
        narrowed = copy.copy(self)
        vars(narrowed).update(mutants=tuple(mutants), fingerprint=self.fingerprint)
        return narrowed

    def work(self, decoy: str | None = None) -> dict[str, bytes]:
        """The reference or a decoy, as a student would hand it in."""
        return modules.encoded(self.decoys[decoy] if decoy else self.files)

    def on_disk(self, file: str) -> str:
        """The path of one of `files` from the folder that holds the reference, whose name may differ."""
        top, slash, rest = file.partition("/")
        return self.reference_path.name + slash + rest if top.removesuffix(".py") == self.module else file

    def bound(self, files: Files) -> dict[str, str]:
        """An implementation's sources, by the names that they run under."""
        return {bound_name(path, (self.module, *self.siblings)): text for path, text in files.items()}

    @cached_property
    def subject(self) -> CodeUnderTest:
        """The reference, as the engine takes it."""
        packages = self.bound({path: "" for path in self.files if path.endswith("/__init__.py")})
        return CodeUnderTest(
            self.bound(self.files), blocks=self.blocks, entry=self.module, packages=tuple(packages)
        )

    @cached_property
    def public_modules(self) -> dict[str, tuple[str, ...]]:
        """The modules of the reference that tests may import, each with the names that they may see."""
        return {
            name: modules.public_names(self.files, path)
            for path in self.files
            if top_of(name := module_name(path)) in (self.module, *self.siblings) and "._" not in name
        }

    @property
    def public(self) -> tuple[str, ...]:
        """The names that tests may see of `module` itself."""
        return self.public_modules[self.module]

    @property
    def names(self) -> list[str]:
        """All that tests may see, of any module."""
        return [name for names in self.public_modules.values() for name in names]

    def forwarders(self, present: Mapping[str, object]) -> dict[str, str]:
        """A module for each public submodule that an implementation lacks, to hand on the package's names."""
        return {
            name: modules.forwarding_source(self.module, names)
            for name, names in self.public_modules.items()
            if name not in present and name.startswith(f"{self.module}.")
        }

    @cached_property
    def decoy_variants(self) -> dict[str, dict[str, str]]:
        """Each decoy as the engine takes it: in place of every module of the reference."""
        blank = dict.fromkeys(self.subject.modules, "")
        found = {name: self.bound(files) for name, files in self.decoys.items()}
        return {name: blank | self.forwarders(own) | own for name, own in found.items()}

    def _model_suite(self, place: Path) -> Suite:
        return model_suite(place, self.module, self.independent, {*self.answers} - {*self.helpers})

    @cached_property
    def suite(self) -> Suite:
        """The properties that are not held out."""
        suite, secret = self._model_suite(self.properties), self.held_out_properties
        root = (self.properties if self.properties.is_dir() else self.properties.parent).resolve()
        files = {
            name: data
            for name, data in suite.files.items()
            if not (secret and (root / name).is_relative_to(secret.resolve()))
        }
        return dataclasses.replace(suite, files=files, targets=tuple(t for t in suite.targets if t in files))

    @cached_property
    def held_out_suite(self) -> Suite | None:
        """The held-out properties, which may use the helpers and fixtures of the others."""
        if self.held_out_properties is None:
            return None
        secret = self._model_suite(self.held_out_properties)
        files = {**self.suite.files, **{f"{HELD_OUT}/{name}": data for name, data in secret.files.items()}}
        targets = tuple(f"{HELD_OUT}/{target}" for target in secret.targets)
        return dataclasses.replace(self.suite, files=files, targets=targets)

    @property
    def suites(self) -> list[Suite]:
        """The properties, and then the held-out ones if there are any."""
        return [suite for suite in (self.suite, self.held_out_suite) if suite]

    @property
    def test_files(self) -> tuple[str, ...]:
        """The files of the properties that are not held out."""
        return self.suite.targets

    @property
    def held_out_files(self) -> tuple[str, ...]:
        return self.held_out_suite.targets if self.held_out_suite else ()

    @cached_property
    def sentences(self) -> dict[tuple[str, str], str]:
        """The docstring of every property, held out or not, by file and function."""
        return sentences(
            {file: self.suites[-1].files[file] for file in self.test_files + self.held_out_files}
        )

    @cached_property
    def property_trees(self) -> dict[str, ast.Module]:
        """The syntax tree of each file of the properties, held out or not, and of their helpers."""
        return dict(parsed(self.suites[-1].files))

    @cached_property
    def slow_imports(self) -> tuple[str, ...]:
        """What `imports.preload` names, and the heavy libraries that the reference and properties import."""
        tests = [data for name, data in self.suites[-1].files.items() if name.endswith(".py")]
        sources = [*self.files.values(), *(data.decode(errors="replace") for data in tests)]
        own = {top_of(module_name(path)) for path in self.files}
        return tuple(dict.fromkeys([*self.preload, *heavy_imports(sources, own)]))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that can change what a run finds, which wording and amounts of points cannot.

        A half that earns no points is not checked in the same way, so whether each earns any does count.
        """
        mutants = [(m.id, m.module, m.edits, m.others, m.graded, m.required) for m in self.mutants]
        rules = self.threshold, self.blocks, self.importable, self.allowed, self.banned, self.limits
        earning = bool(self.points.tests), bool(self.points.implementation)
        scoring = earning, self.points.unscored, self.points.parts, self.first, self.example_text
        decoys = {name: sorted(files.items()) for name, files in sorted(self.decoys.items())}
        suites = [
            dataclasses.replace(suite, origin=None, executable=frozenset(), folders=()).digest
            for suite in self.suites
        ]
        suites += [
            digest(Path(path).stat().st_size) for path in self.suite.read_in_place if Path(path).exists()
        ]
        code = self.module, sorted(self.files.items()), mutants, decoys
        return digest(code, suites, rules, scoring, self.variables)


@dataclass(frozen=True, kw_only=True)
class RepositoryAssignment(Assignment):
    """One whose `files` are those of the instructor's student files that the tests reach, by import path."""

    repository: Repository
    imported: Imported
    decoy_work: Mapping[str, dict[str, bytes]]

    @property
    def handed_in_as(self) -> str:
        return " and ".join(self.repository.layout.student_files)

    def on_disk(self, file: str) -> str:
        return self.imported.paths[module_name(file)]

    def work(self, decoy: str | None = None) -> dict[str, bytes]:
        if decoy:
            return self.decoy_work[decoy]
        return self.repository.solution | {
            self.on_disk(file): text.encode() for file, text in self.files.items()
        }

    @cached_property
    def stubs(self) -> Files:
        """With an empty file or package for each of the student's that the tests do not import."""
        stubs = {
            self.on_disk(file): text for file, text in stub_files(self.files, self.public_modules).items()
        }
        own = self.repository.solution
        for entry in self.repository.layout.student_files:
            if (
                entry in own
                or f"{entry}/__init__.py" in own
                or not any(is_under(path, [entry]) for path in stubs)
            ):
                stubs.setdefault(entry if entry in own else f"{entry}/__init__.py", "")
        return stubs

    @cached_property
    def public_modules(self) -> dict[str, tuple[str, ...]]:
        """Those that the course's own files import."""
        importers, own = self.imported.importers, self.repository.solution
        return {
            module_name(file): modules.public_names(self.files, file)
            for file in self.files
            if importers[self.on_disk(file)] - own.keys()
        }

    @cached_property
    def suite(self) -> Suite:
        suite, tests = self.repository.suite, self.repository.layout.tests
        # Installing the project would put the folders of its packages on the path.
        roots = [self.imported.roots[self.on_disk(file)] for file in self.files]
        roots = [*suite.import_roots, *(root for root in roots if root != tests)]
        targets = self.test_files if self.independent else suite.targets
        return dataclasses.replace(
            suite, targets=targets, import_roots=tuple(dict.fromkeys(roots)), independent=self.independent
        )

    @cached_property
    def held_out_suite(self) -> Suite | None:
        if not (secret := self.repository.held_out):
            return None
        targets = tuple(path for path in sorted(secret) if is_test_file(path))
        return dataclasses.replace(self.suite, files={**self.suite.files, **secret}, targets=targets)

    @property
    def test_files(self) -> tuple[str, ...]:
        return self.repository.test_files


def _apply_rule(mutants: list[Curated], rule: dict[str, Any], path: Path) -> tuple[Curated, ...]:
    graded, required = rule.get("graded", ["*"] if mutants else []), rule.get("required", [])
    for pattern in (*graded, *required):
        if not any(fnmatchcase(mutant.id, pattern) for mutant in mutants):
            raise UsageError(f"{path}: the rule names {pattern!r}, which matches no mutant")
    ruled = []
    for mutant in mutants:
        needed = any(fnmatchcase(mutant.id, pattern) for pattern in required)
        counts = needed or mutant.held_out or any(fnmatchcase(mutant.id, pattern) for pattern in graded)
        ruled.append(dataclasses.replace(mutant, graded=counts, required=needed))
    if ruled and not any(mutant.graded for mutant in ruled):
        raise UsageError(f"{path}: no mutant is graded")
    return tuple(sorted(ruled, key=lambda mutant: (not mutant.graded, not mutant.required)))


def sibling_modules(reference: Path, module: str, properties: list[Path]) -> tuple[str, ...]:
    """The modules beside the reference that the properties import, and do not have themselves."""
    entry = entry_at(reference, module)
    if entry is None or (entry.parent / "__init__.py").is_file():
        return ()
    files = {n: data for place in properties for n, data in model_suite(place, module, False).files.items()}
    sources = (data.decode() for name, data in files.items() if name.endswith(".py"))
    tops = {top_of(name) for source in sources for name in imported_names(source)}
    return tuple(
        name for name in sorted(tops - top_level_names(files) - {module}) if entry_in(entry.parent, name)
    )


def _variables(table: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    passed = {name: os.environ[name] for name in table.get("pass", ()) if name in os.environ}
    return tuple(sorted((table.get("set", {}) | passed).items()))


# The reference, the decoys, and the fields that depend on the kind of assignment.
_Code = tuple[Implementation, dict[str, Implementation], dict[str, Any]]


def _read_modules(settings: dict[str, Any], decoys: list[Path], path: Path) -> _Code:
    module, place = settings["module"], settings["reference"]
    tests = [each for key in ("properties", "held_out.properties") if (each := settings.get(key))]
    siblings = sibling_modules(place, module, tests)
    reference = read_implementation(place, module, siblings)
    others = {id_of(each, module): read_implementation(each, module, siblings) for each in decoys}
    return reference, others, {"module": module, "siblings": siblings}


def _read_repository(settings: dict[str, Any], decoys: list[Path], path: Path) -> _Code:
    layout = layout_of(settings["reference"], settings["properties"], settings["student_files"], path)
    answers = [*settings["files"], *settings["mutants"], *settings["held_out.mutants"], *decoys]
    repository = read_repository(settings["reference"], layout, answers, settings.get("held_out.properties"))
    reference, imported = read_student_files(repository, repository.solution, repository.root)
    work = {
        each.name: {name: read_bytes(file) for name, file in layout.paths_in(each).items()} for each in decoys
    }
    others = {each.name: read_student_files(repository, work[each.name], each)[0] for each in decoys}
    names = [module_name(file) for found in (reference, *others.values()) for file in found.sources]
    fields = {"module": names[0], "siblings": tuple(dict.fromkeys(map(top_of, names)))}
    return reference, others, fields | {"repository": repository, "imported": imported, "decoy_work": work}


def load_assignment(name_or_toml: str | Path = "heads") -> Assignment:
    """Read a built-in assignment by its name, or an assignment.toml or its folder. Raises UsageError."""
    path = find(str(name_or_toml))
    return assignment_from(settings_of(path), path)


def assignment_from(settings: dict[str, Any], path: Path) -> Assignment:
    """The assignment that has these settings, as `settings_of` gives them for the file at `path`."""
    secret = {*settings["held_out.mutants"], *settings["held_out.decoys"]}
    patches, places = (settings[key] + settings[f"held_out.{key}"] for key in ("mutants", "decoys"))
    kind: type[Assignment] = Assignment
    read_code = _read_modules
    if settings.get("student_files"):
        kind, read_code = RepositoryAssignment, _read_repository
    reference, decoys, fields = read_code(settings, places, path)
    module, shared = fields["module"], (fields["module"], *fields["siblings"])
    mutants = [dataclasses.replace(read_mutant(p, reference, shared), held_out=p in secret) for p in patches]
    read = [pair for found in (reference, *decoys.values()) for pair in found.origins.items()]
    rule, hints, imports, limits = (settings.get(k, {}) for k in ("rule", "hints", "imports", "limits"))
    most = hints.get("most", "symptom")
    assignment = kind(
        **fields,
        name=settings.get("name") or (reference.place.name if "repository" in fields else module),
        path=path.absolute(),
        reference_path=reference.place,
        files=reference.sources,
        properties=settings["properties"],
        independent=settings.get("independent", False),
        contract=settings.get("contract"),
        example=settings.get("example"),
        mutants=_apply_rule(mutants, rule, path),
        decoys={name: decoy.sources for name, decoy in decoys.items()},
        held_out_decoys=frozenset(id_of(place, settings["module"]) for place in places if place in secret),
        threshold=rule.get("threshold", 0.8),
        hint_level=min(hints.get("level", "symptom"), most, key=HINT_LEVELS.index),
        most_hints=most,
        diff=hints.get("diff", True),
        points=read_points(settings.get("points", {}), bool(mutants), path),
        blocks=imports.get("blocks"),
        importable=tuple(imports.get("headcheck", ())),
        allowed=tuple(imports["allowed"]) if "allowed" in imports else None,
        preload=tuple(imports.get("preload", ())),
        limits=Limits(**{"suite_seconds": 180.0} | limits),
        answers=tuple(p.resolve() for p in (*settings["files"], *(file for _, file in read), *patches)),
        helpers=tuple(file.resolve() for name, file in read if top_of(module_name(name)) not in shared),
        held_out_properties=settings.get("held_out.properties"),
        banned=tuple(imports.get("banned", ())),
        variables=_variables(settings.get("environment", {})),
        first=tuple(settings.get("feedback", {}).get("first", ())),
        server=settings.get("server"),
    )
    if assignment.points.parts:
        check_parts(assignment.points, assignment.sentences, path)
    return assignment
