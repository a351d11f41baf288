"""Read the file names of a Canvas download: whose each file is, and what it was called."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from headcheck.grading.people import Person, Submission, is_group_name
from headcheck.grading.tree import Folder, Node, folder_of

_ENDING = r"(?:(?P<upload>\d+)_(?P<file>.+)|(?:text|link)\.html)"
_NAMED = re.compile(rf"(?P<name>.+?)(?P<late>_LATE|_late)?_(?P<user>\d+)_{_ENDING}")
# A group's name may end in a number, which then looks like the user's id.
_NUMBERED = re.compile(rf"(?P<name>.+?_\d+)(?P<late>)_(?P<user>\d+)_{_ENDING}")
_ANONYMOUS = re.compile(rf"(?P<late>LATE_|late_)?(?P<name>anon_[A-Za-z0-9]{{5}})(?P<user>)_{_ENDING}")


@dataclass(frozen=True)
class _Upload:
    node: Node
    name: str
    user: str  # empty under anonymous grading
    late: bool
    number: int  # later uploads have higher ones
    file: str


def _upload(node: Node, pattern: re.Pattern[str]) -> _Upload | None:
    if isinstance(node, Folder) or not (mark := pattern.fullmatch(node.name)):
        return None
    number = int((mark["upload"] or "0")[:30])
    return _Upload(node, mark["name"], mark["user"], bool(mark["late"]), number, mark["file"] or node.name)


def _ends_in_a_number(plain: list[_Upload], numbered: list[_Upload], known: Collection[str]) -> bool:
    """Whether `team_1_101_9001_a.py` is a.py from user 101 of team_1, and not 9001_a.py from user 1."""
    first, second = plain[0], numbered[0]
    if len(numbered) < len(plain) or any(upload.user != second.user for upload in numbered):
        return False
    if (first.user in known) != (second.user in known):
        return second.user in known
    ids_grow = len(first.user) <= 2 < len(second.user) <= len(str(second.number))
    return len(plain) > 1 or is_group_name(first.name) or ids_grow


def _uploads(nodes: list[Node], known: Collection[str]) -> list[list[_Upload]]:
    """Each submission's files."""
    anonymous: dict[str, list[_Upload]] = defaultdict(list)
    named: dict[tuple[str, str], list[_Upload]] = defaultdict(list)
    for node in nodes:
        if upload := _upload(node, _ANONYMOUS):
            anonymous[upload.name].append(upload)
        elif upload := _upload(node, _NAMED):
            named[upload.name, upload.user].append(upload)
    found = list(anonymous.values())
    for plain in named.values():
        numbered = [upload for each in plain if (upload := _upload(each.node, _NUMBERED))]
        numbered = [upload for upload in numbered if upload.name == f"{plain[0].name}_{plain[0].user}"]
        found.append(numbered if numbered and _ends_in_a_number(plain, numbered, known) else plain)
    return found


def is_download(nodes: list[Node]) -> bool:
    """Whether these are named as Canvas names them.

    Plain names can look the same (`name_2026_01_31.zip`), but there one number has many names.
    """
    users = [files[0].user or files[0].name for files in _uploads(nodes, ())]
    return bool(users) and len(users) == len(set(users))


def submissions(nodes: list[Node], known: Collection[str] = ()) -> tuple[list[Submission], list[Node]]:
    """The submissions among `nodes`, and the nodes that are in none. `known` are the roster's user ids."""
    found, taken = [], set[int]()
    for files in _uploads(nodes, known):
        files.sort(key=lambda upload: upload.number)  # of two with one name, the later counts
        name, late = files[0].name, any(upload.late for upload in files)
        folder = folder_of(name, [replace(upload.node, name=upload.file) for upload in files])
        found.append(Submission(name, Person(name, canvas_id=files[0].user), folder, late))
        taken.update(id(upload.node) for upload in files)
    return found, [node for node in nodes if id(node) not in taken]
