"""Find an assignment.toml, and read its settings over those of the file that it extends."""

from pathlib import Path
from typing import Any

from headcheck.course.implementations import entry_at
from headcheck.engine.cache import package_folder
from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml
from headcheck.support.schema import require

FILENAME = "assignment.toml"
_FILES = ("reference", "properties", "contract", "example")


def built_in() -> dict[str, Path]:
    """The assignment.toml of each built-in assignment, by name."""
    return {
        path.parent.name: path for path in sorted(package_folder("headcheck.mutants").glob(f"*/{FILENAME}"))
    }


def built_in_name(path: Path) -> str | None:
    """The name of the built-in assignment whose file this is."""
    return next((name for name, ours in built_in().items() if ours.samefile(path)), None)


def find(name: str, folder: Path = Path()) -> Path:
    """The assignment.toml that a built-in name, a file or a folder stands for."""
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
    base = _read(find(document["extends"], folder), (*seen, path.resolve())) if "extends" in document else {}
    for table, prefix in ((document, ""), (document.get("held_out", {}), "held_out.")):
        for key in ("mutants", "decoys"):
            names = [table[key]] if isinstance(table.get(key), str) else table.get(key, [])
            added = [_existing(folder, name, prefix + key, path) for name in names]
            document[prefix + key] = base.get(prefix + key, []) + added
    if name := document.get("held_out", {}).get("properties"):
        document["held_out.properties"] = _existing(folder, name, "held_out.properties", path)
    hints = document.get("hints", {})
    if "level" in hints:
        hints.setdefault("most", hints["level"])
    document["files"] = [*base.get("files", []), path.absolute()]
    return base | {k: base.get(k, {}) | v if isinstance(v, dict) else v for k, v in document.items()}


def id_of(place: Path, module: str) -> str:
    """The id of a mutant or a decoy: its file's name, or its folder's unless that is just the module's."""
    if not place.is_dir():
        return place.stem
    return place.parent.name if place.name == module else place.name


def _members(place: Path, suffix: str, module: str, student_files: list[str]) -> list[Path]:
    """The mutants or decoys at a path. A decoy may be a package, or a folder that holds the work."""
    if not place.is_dir():
        return [place]
    if suffix != ".py":
        return sorted(place.glob(f"*{suffix}"))
    if student_files:
        return [
            p
            for p in (place, *sorted(place.iterdir()))
            if any((p / entry).exists() for entry in student_files)
        ]
    start = place / "__init__.py"
    if start.is_file() and start.stat().st_size:
        return [place]
    return [p for p in sorted(place.iterdir()) if (entry_at(p, module) if p.is_dir() else p.suffix == suffix)]


def _listed(
    places: list[Path], suffix: str, module: str, skip: list[Path], student_files: list[str]
) -> list[Path]:
    found = [member for place in places for member in _members(place, suffix, module, student_files)]
    return [p for p in found if not p.name.startswith((".", "_")) and not any(map(p.samefile, skip))]


def settings_of(path: Path) -> dict[str, Any]:
    """The settings over those that the file extends, with its mutants and decoys listed one by one."""
    settings = _read(path)
    student_files = settings.get("student_files", [])
    if student_files:
        settings["module"] = ""  # the tests' imports name the modules
    for key in ("student_files" if student_files else "module", "reference", "properties"):
        if not settings.get(key):
            raise UsageError(f"{path}: {key} is missing")
    module, own, named = settings["module"], [*settings["files"], settings["reference"]], settings["mutants"]
    for key, suffix in (("mutants", ".toml"), ("decoys", ".py")):
        secret = settings[f"held_out.{key}"] = _listed(
            settings[f"held_out.{key}"], suffix, module, own, student_files
        )
        settings[key] = [
            file for file in _listed(settings[key], suffix, module, own, student_files) if file not in secret
        ]
        ids: dict[str, Path] = {}
        for file in settings[key] + secret:
            if (other := ids.setdefault(id_of(file, module), file)) != file:
                raise UsageError(f"{file}: {other} has the same id")
    if not settings["mutants"] + settings["held_out.mutants"]:
        if named:
            raise UsageError(f"{path}: the mutants' folder has no ID.toml file")
        if settings.get("points", {}).get("tests"):
            raise UsageError(f"{path}: mutants is missing, so points.tests cannot be earned")
    return settings
