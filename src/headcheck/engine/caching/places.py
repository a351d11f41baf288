"""Keep each `file.py:12` in a stored message true after an edit elsewhere has moved that line."""

import functools
import re
from collections import Counter
from collections.abc import Mapping

from headcheck.engine.cache import digest
from headcheck.engine.model import SOLUTION

_PLACE = re.compile(r'((?<=\()[^()"]+?\.py|[\w./-]+\.py):(\d{1,9})')
_DEFINITION = re.compile(rb"(\s*)(?:async\s+)?(?:def|class)\s+(\w+)")


@functools.lru_cache(maxsize=64)
def _anchors(source: bytes) -> list[str]:
    """A name for each line that does not depend on its number: its text, and the definitions it follows."""
    found, seen, outer, inner = [], Counter[object](), b"", b""
    for line in source.splitlines():
        if definition := _DEFINITION.match(line):
            outer, inner = (outer, definition[2]) if definition[1] else (definition[2], b"")
        seen[key := (outer, inner, line)] += 1
        found.append(digest(key, seen[key])[:16])
    return found


def _lines_of(path: str, files: Mapping[str, bytes]) -> list[str]:
    """An implementation's files are also named from their own folder."""
    return _anchors(files.get(path) or files.get(f"{SOLUTION}/{path}", b""))


def anchor(text: str, files: Mapping[str, bytes]) -> dict[str, str]:
    """What `relocate` needs to find each line of `files` that the text refers to."""
    found = ((place[0], _lines_of(place[1], files), int(place[2])) for place in _PLACE.finditer(text))
    return {place: lines[number - 1] for place, lines, number in found if 0 < number <= len(lines)}


def relocate(text: str, anchors: Mapping[str, str], files: Mapping[str, bytes]) -> str | None:
    """The text with today's line numbers, or None if one of its lines is gone."""

    def moved(place: re.Match[str]) -> str:
        if place[0] not in anchors:
            return place[0]
        return f"{place[1]}:{_lines_of(place[1], files).index(anchors[place[0]]) + 1}"

    try:
        return _PLACE.sub(moved, text)
    except ValueError:
        return None
