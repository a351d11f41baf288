"""An assignment, built from its assignment.toml. The built-in ones use the same file as an instructor's."""

import ast
import dataclasses
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from headcheck.course.assignment_file import find, settings_of
from headcheck.course.patches import Curated, load_mutant
from headcheck.course.snapshot import model_suite
from headcheck.engine.cache import digest
from headcheck.engine.compiling import parse
from headcheck.engine.model import Limits, Subject, Suite
from headcheck.support.errors import UsageError
from headcheck.support.files import read_source

HINT_LEVELS = ("none", "function", "symptom", "witness")


@dataclass(frozen=True)
class Points:
    tests: float = 100
    implementation: float = 0
    cap: float = 1.0  # the share of the test points that can be kept when a required mutant survives
    unscored: tuple[str, ...] = ()  # patterns for files and names of properties that earn nothing by passing

    def scores(self, file: str, name: str) -> bool:
        return not any(fnmatchcase(text, pattern) for text in (file, name) for pattern in self.unscored)


@dataclass(frozen=True)
class Assignment:
    name: str
    module: str
    path: Path
    reference_path: Path
    reference: str
    properties: Path  # the model suite
    independent: bool
    contract: Path | None
    example: Path | None
    mutants: tuple[Curated, ...]
    decoys: dict[str, str]  # name to source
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

    @property
    def subject(self) -> Subject:
        return Subject({self.module: self.reference}, blocks=self.blocks, entry=self.module)

    @cached_property
    def suite(self) -> Suite:
        return model_suite(self.properties, self.module, self.independent, self.answers)

    @cached_property
    def public(self) -> tuple[str, ...]:
        """The reference's `__all__`, or else what it defines without a leading underscore."""
        names: list[str] = []
        for node in parse(self.reference).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                names.append(node.name)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                stored = [
                    n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
                ]
                if stored == ["__all__"] and isinstance(node.value, ast.List | ast.Tuple):
                    return tuple(
                        str(item.value) for item in node.value.elts if isinstance(item, ast.Constant)
                    )
                names += stored
        return tuple(name for name in dict.fromkeys(names) if not name.startswith("_"))

    @cached_property
    def fingerprint(self) -> str:
        """Of all that can change what a run finds. Points and wording are not in it."""
        mutants = [(m.id, m.edits, m.graded, m.required) for m in self.mutants]
        rules = self.threshold, self.blocks, self.importable, self.allowed, self.limits, self.points.unscored
        return digest(self.module, self.reference, mutants, self.decoys, self.suite.digest, rules)


def _python(path: Path) -> str:
    source = read_source(path)
    try:
        parse(source)
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path}: not valid Python: {error}") from None
    return source


def _apply_rule(mutants: list[Curated], rule: dict[str, Any], path: Path) -> tuple[Curated, ...]:
    graded, required = rule.get("graded", ["*"]), rule.get("required", [])
    for pattern in (*graded, *required):
        if not any(fnmatchcase(mutant.id, pattern) for mutant in mutants):
            raise UsageError(f"{path}: the rule names {pattern!r}, which matches no mutant")
    ruled = []
    for mutant in mutants:
        needed = any(fnmatchcase(mutant.id, pattern) for pattern in required)
        counts = needed or mutant.held_out or any(fnmatchcase(mutant.id, pattern) for pattern in graded)
        ruled.append(dataclasses.replace(mutant, graded=counts, required=needed))
    if not any(mutant.graded for mutant in ruled):
        raise UsageError(f"{path}: no mutant is graded")
    return tuple(sorted(ruled, key=lambda mutant: (not mutant.graded, not mutant.required)))


def load_assignment(name_or_toml: str | Path = "heads") -> Assignment:
    path = find(str(name_or_toml))
    settings = settings_of(path)
    module, reference = settings["module"], _python(settings["reference"])
    secret = {*settings["held_out.mutants"], *settings["held_out.decoys"]}
    patches, decoys = (settings[key] + settings[f"held_out.{key}"] for key in ("mutants", "decoys"))
    mutants = [dataclasses.replace(load_mutant(p, module, reference), held_out=p in secret) for p in patches]
    if not mutants:
        raise UsageError(f"{path}: the mutants' folder has no ID.toml file")
    rule, hints, points, imports, limits = (
        settings.get(k, {}) for k in ("rule", "hints", "points", "imports", "limits")
    )
    most = hints.get("most", "symptom")
    return Assignment(
        name=settings.get("name", module),
        module=module,
        path=path.absolute(),
        reference_path=settings["reference"],
        reference=reference,
        properties=settings["properties"],
        independent=settings.get("independent", False),
        contract=settings.get("contract"),
        example=settings.get("example"),
        mutants=_apply_rule(mutants, rule, path),
        decoys={decoy.stem: _python(decoy) for decoy in decoys},
        held_out_decoys=frozenset(decoy.stem for decoy in decoys if decoy in secret),
        threshold=rule.get("threshold", 0.8),
        hint_level=min(hints.get("level", "symptom"), most, key=HINT_LEVELS.index),
        most_hints=most,
        diff=hints.get("diff", True),
        points=Points(**points | {"unscored": tuple(points.get("unscored", ()))}),
        blocks=imports.get("blocks"),
        importable=tuple(imports.get("headcheck", ())),
        allowed=tuple(imports["allowed"]) if "allowed" in imports else None,
        preload=tuple(imports.get("preload", ())),
        limits=Limits(**{"suite_seconds": 180.0} | limits),
        answers=tuple(p.resolve() for p in (*settings["files"], settings["reference"], *patches, *decoys)),
    )
