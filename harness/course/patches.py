"""Curated mutants: small patches on a reference, each with the words that describe it."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from headcheck.engine.model import Edit, Mutant
from headcheck.support.errors import UsageError
from headcheck.support.files import read_toml
from headcheck.support.schema import require


@dataclass(frozen=True)
class Curated(Mutant):
    title: str
    function: str = ""
    symptom: str = ""
    hints: tuple[str, ...] = ()
    held_out: bool = False
    graded: bool = True
    required: bool = False


def _locate(old: str, new: str, reference: str, path: Path) -> Edit:
    if (count := reference.count(old)) != 1:
        raise UsageError(
            f"{path}: the patch does not apply: {old!r} is in the reference {count} times, not once"
        )
    if old == new:
        raise UsageError(f"{path}: an edit changes nothing")
    start = reference.index(old)
    return Edit(start, start + len(old), new)


def load_mutant(path: Path, module: str, reference: str) -> Curated:
    document = read_toml(path)
    require(document, "mutant", path)
    edits = sorted(
        (_locate(e["old"], e["new"], reference, path) for e in document["edits"]), key=lambda e: e.start
    )
    if any(one.end > other.start for one, other in itertools.pairwise(edits)):
        raise UsageError(f"{path}: two edits overlap")
    # Unless the file says otherwise, the fault is in the top-level definition that the first edit touches.
    above = re.findall(r"^(?:def|class|async def) (\w+)", reference[: edits[0].end], re.MULTILINE)
    function = document.get("function", above[-1] if above else "")
    words = document["title"], function, document.get("symptom", ""), tuple(document.get("hints", ()))
    return Curated(path.stem, module, tuple(edits), *words)
