"""Read the folder names of a Moodle download, and find the columns of its worksheet in any language."""

import re
from collections import defaultdict
from dataclasses import replace

from headcheck.grading.people import Person, Submission, Worksheet
from headcheck.grading.tree import Folder, Node
from headcheck.support.names import fold

# The number is a participant's or a group's. The default group has none.
_FOLDER = re.compile(r"(?P<name>.+?)(?:_(?P<number>\d+))?_assignsubmission_(?:file|onlinetext)_?(?P<file>.*)")
_IDENTIFIER = re.compile(r"(\D{2,}?)(\d+)")
_QUALIFIED = re.compile(r"(.+?) ?[(（](\D+)[)）]")  # as in "Last modified (grade)"


def is_download(nodes: list[Node]) -> bool:
    """Whether these are named as Moodle names them."""
    return any(_FOLDER.fullmatch(node.name) for node in nodes)


def _merged(name: str, parts: list[Node]) -> Folder:
    """One folder for a submission's files and its online text."""

    def children() -> list[Node]:
        found: list[Node] = []
        for part in parts:
            found += part.children() if isinstance(part, Folder) and _FOLDER.fullmatch(part.name) else [part]
        return found

    return Folder(name, children)


def submissions(nodes: list[Node]) -> tuple[list[Submission], list[Node]]:
    """The submissions among `nodes`, and the nodes that are in none."""
    parts: dict[Person, list[Node]] = defaultdict(list)
    rest = []
    for node in nodes:
        if mark := _FOLDER.fullmatch(node.name):
            part = replace(node, name=mark["file"]) if mark["file"] else node
            parts[Person(mark["name"], moodle_id=mark["number"] or "")].append(part)
        else:
            rest.append(node)
    return [Submission(who.name, who, _merged(who.name, found)) for who, found in parts.items()], rest


def worksheet_columns(header: list[str], rows: list[list[str]]) -> tuple[Worksheet, dict[str, str]] | None:
    """A grading worksheet's words, and the heading of each roster column. None if this is no worksheet.

    The headings are translated, but Moodle keeps their order: the identifier; unless marking is blind, the
    name and the email; the status; the group, if any; the grade and its maximum; and two times, each
    headed "Last modified (...)", of which the second is the grade's.
    """
    columns = [[row[index] for row in rows if index < len(row)] for index in range(len(header))]
    marks = [_IDENTIFIER.fullmatch(cell) for cell in columns[0]] if columns else []
    prefixes = {mark[1] if mark else None for mark in marks}
    times = [(index, mark) for index, text in enumerate(header) if (mark := _QUALIFIED.fullmatch(text))]
    if len(prefixes) != 1 or not (prefix := prefixes.pop()) or not times:
        return None

    def number(index: int) -> float | None:
        cells = set(columns[index])
        return (
            float(min(cells).replace(",", "."))
            if len(cells) == 1 and re.fullmatch(r"\d+[.,]\d+", min(cells))
            else None
        )

    twice = [time for time in times if sum(other[1] == time[1][1] for _, other in times) > 1]
    modified, qualified = (twice or times)[-1]
    grade = next((index for index in range(2, modified) if fold(header[index]) == fold(qualified[2])), None)
    if grade is None:
        grade = next((index - 1 for index in range(modified - 1, 2, -1) if number(index)), None)
    if grade is None:
        return None
    found = {"identifier": header[0], "modified": header[modified]}
    emails = [index for index in range(2, grade) if any("@" in cell for cell in columns[index])]
    if emails or (grade > 2 and len(set(columns[1])) == len(rows) and fold(header[1])[:4] != "stat"):
        found["name"] = header[1]
    if emails:
        found["email"] = header[emails[0]]
    found["group"] = header[grade - 1]  # or else the status, which names no download's folder
    english = Worksheet()
    name, email = found.get("name", english.name), found.get("email", english.email)
    return Worksheet(
        header[0], name, email, header[grade], header[modified], prefix, number(grade + 1)
    ), found
