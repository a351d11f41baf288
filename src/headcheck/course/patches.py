"""Curated mutants: small patches on a reference, each with the words that describe it."""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from headcheck.course.implementations import Implementation
from headcheck.course.modules import bound_name
from headcheck.engine.model import Edit, Mutant
from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml
from headcheck.support.schema import require


@dataclass(frozen=True)
class Curated(Mutant):
    """A mutant that an instructor chose, with what a student may be told of it and whether it counts."""

    title: str
    function: str = ""
    symptom: str = ""
    hints: tuple[str, ...] = ()
    held_out: bool = False
    graded: bool = True
    required: bool = False
    files: tuple[str, ...] = ()  # the reference's file for each edit, in the order in which they were written


def _files_named(name: str, reference: Implementation, path: Path) -> list[str]:
    """The files that an edit's `file` may mean: a path from the package, or from any folder above it."""
    name = name.replace("\\", "/").removeprefix("./")
    exact = [file for file in reference.sources if name in (file, file.partition("/")[2])]
    ending = [file for file, real in reference.origins.items() if real.as_posix().endswith(f"/{name}")]
    if not exact + ending:
        raise UsageError(f"{path}: the reference has no file {name!r}, only {', '.join(reference.origins)}")
    return exact or ending


def _locate(edit: Mapping[str, str], reference: Implementation, path: Path) -> tuple[str, Edit]:
    old, files = (
        edit["old"],
        _files_named(edit["file"], reference, path) if "file" in edit else reference.sources,
    )
    counts = {file: count for file in files if (count := reference.sources[file].count(old))}
    if (total := sum(counts.values())) != 1:
        advice = f"; say which with `file`: {', '.join(counts)}" if len(counts) > 1 else ""
        where = edit.get("file", "the reference")
        raise UsageError(
            f"{path}: the patch does not apply: {old!r} is in {where} {total} times, not once{advice}"
        )
    if old == edit["new"]:
        raise UsageError(f"{path}: an edit changes nothing")
    (file,) = counts
    start = reference.sources[file].index(old)
    return file, Edit(start, start + len(old), edit["new"])


def read_mutant(path: Path, reference: Implementation, shared: Collection[str]) -> Curated:
    """Read a mutant's file. `shared` names the reference's top-level modules that tests import."""
    document = read_toml(path)
    require(document, "mutant", path)
    located = [_locate(edit, reference, path) for edit in document["edits"]]
    files = tuple(file for file, _ in located)
    parts = []
    for file in dict.fromkeys(files):
        edits = sorted((edit for where, edit in located if where == file), key=lambda edit: edit.start)
        if any(one.end > other.start for one, other in itertools.pairwise(edits)):
            raise UsageError(f"{path}: two edits overlap")
        parts.append(Mutant(path.stem, bound_name(file, shared), tuple(edits)))
    first, *others = parts
    # Unless the file says otherwise, the fault is in the top-level definition that the first edit touches.
    before = reference.sources[files[0]][: first.edits[0].end]
    above = re.findall(r"^(?:def|class|async def) (\w+)", before, re.MULTILINE)
    function = document.get("function", above[-1] if above else "")
    words = document["title"], function, document.get("symptom", ""), tuple(document.get("hints", ()))
    return Curated(first.id, first.module, first.edits, *words, files=files, others=tuple(others))
