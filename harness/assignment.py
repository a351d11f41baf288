"""An assignment, read from its assignment.toml. The built-in ones use the same file as an instructor's."""

import ast
import dataclasses
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from headcheck.engine.cache import digest, package_folder
from headcheck.engine.compiling import parse
from headcheck.engine.model import Limits, Subject, Suite
from headcheck.errors import UsageError
from headcheck.files import read_source, read_toml
from headcheck.patches import Curated, load_mutant
from headcheck.schema import require
from headcheck.snapshot import model_suite

FILENAME = "assignment.toml"
HINT_LEVELS = ("none", "function", "symptom", "witness")
_FILES = ("reference", "properties", "contract", "example")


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


def built_in() -> dict[str, Path]:
    return {
        path.parent.name: path for path in sorted(package_folder("headcheck.mutants").glob(f"*/{FILENAME}"))
    }


def _find(name: str, folder: Path = Path()) -> Path:
    if name in built_in():
        return built_in()[name]
    path = folder / name
    if path.exists():
        return path / FILENAME if path.is_dir() else path
    raise UsageError(f"{path}: no such file, and not a built-in assignment ({', '.join(built_in())})")


def _existing(folder: Path, name: str, key: str, path: Path) -> Path:
    found = folder / name.replace("\\", "/")
    if "\0" in name or not found.exists():
        raise UsageError(f"{path}: {key} names {name!r}, which does not exist")
    return found


def _read(path: Path, seen: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The file's settings over those of the one it extends, with every path made whole."""
    if path.resolve() in seen:
        raise UsageError(f"{path}: it extends itself")
    document = read_toml(path)
    if isinstance(version := document.get("format", 1), int) and version > 1:
        raise UsageError(f"{path}: format {version} needs a newer headcheck")
    require(document, "assignment", path)
    folder = path.parent.absolute()
    document |= {key: _existing(folder, document[key], key, path) for key in _FILES if key in document}
    base = _read(_find(document["extends"], folder), (*seen, path.resolve())) if "extends" in document else {}
    for table, prefix in ((document, ""), (document.get("held_out", {}), "held_out.")):
        for key in ("mutants", "decoys"):
            names = [table[key]] if isinstance(table.get(key), str) else table.get(key, [])
            added = [_existing(folder, name, prefix + key, path) for name in names]
            document[prefix + key] = base.get(prefix + key, []) + added
    hints = document.get("hints", {})
    if "level" in hints:
        hints.setdefault("most", hints["level"])
    document["files"] = [*base.get("files", []), path.absolute()]
    return base | {k: base.get(k, {}) | v if isinstance(v, dict) else v for k, v in document.items()}


def _listed(places: list[Path], suffix: str, skip: list[Path]) -> list[Path]:
    found = [p for place in places for p in (sorted(place.glob(f"*{suffix}")) if place.is_dir() else [place])]
    found = [p for p in found if not p.name.startswith((".", "_")) and not any(map(p.samefile, skip))]
    stems: dict[str, Path] = {}
    for path in found:
        if stems.setdefault(path.stem, path) != path:
            raise UsageError(f"{path}: {stems[path.stem]} has the same id")
    return found


def settings_of(path: Path) -> dict[str, Any]:
    """The settings over those that the file extends, with its mutants and decoys listed file by file."""
    settings = _read(path)
    own = [*settings["files"], settings["reference"]]
    for key, suffix in (("mutants", ".toml"), ("decoys", ".py")):
        secret = settings[f"held_out.{key}"] = _listed(settings[f"held_out.{key}"], suffix, own)
        settings[key] = [file for file in _listed(settings[key], suffix, own) if file not in secret]
    return settings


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
    path = _find(str(name_or_toml))
    settings = _read(path)
    for key in ("module", "reference", "properties", "mutants"):
        if not settings.get(key):
            raise UsageError(f"{path}: {key} is missing")
    module, reference = settings["module"], _python(settings["reference"])
    own = [*settings["files"], settings["reference"]]
    secret = {
        p
        for key, kind in (("mutants", ".toml"), ("decoys", ".py"))
        for p in _listed(settings[f"held_out.{key}"], kind, own)
    }
    patches = _listed(settings["mutants"] + settings["held_out.mutants"], ".toml", own)
    decoys = _listed(settings["decoys"] + settings["held_out.decoys"], ".py", own)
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
        answers=tuple(p.resolve() for p in (*own, *patches, *decoys)),
    )
