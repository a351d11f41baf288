"""Who handed in what: a class's folder or zip, in any platform's shape, as a list of unopened submissions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from headcheck.grading import gradescope, tree
from headcheck.grading.arrange import split_version
from headcheck.grading.tree import Damaged, File, Folder, Node, Unusable
from headcheck.support.errors import UsageError
from headcheck.support.names import listed, printable, same_key

MAX_SUBMISSIONS = 20_000
MAX_WRAPPERS = 4

_CANVAS = re.compile(
    r"(?P<name>.+?)(?P<late>_LATE|_late)?_(?P<user>\d+)_(?:(?P<upload>\d+)_(?P<file>.+)|(?:text|link)\.html)"
)
_MOODLE = re.compile(r"(?P<name>.+?)_(?P<user>\d+)_assignsubmission_(?:file|onlinetext)_?(?P<file>.*)")
_GRADESCOPE = re.compile(r"submission_\d+")
_PROJECT_FOLDERS = {"test", "tests", "src", "python"}


@dataclass(frozen=True, slots=True)
class Person:
    """What a platform or a roster says of a student. Any of it may be empty."""

    name: str = ""
    canvas_id: str = ""
    moodle_id: str = ""
    student_id: str = ""
    login: str = ""
    email: str = ""
    section: str = ""

    @property
    def tag(self) -> str:
        """What tells two people of one name apart."""
        return self.canvas_id or self.moodle_id or self.student_id or self.login or self.email


@dataclass(frozen=True, slots=True)
class Submission:
    name: str  # unique in its class
    person: Person
    folder: Folder
    late: bool = False  # as the platform marked it
    submitted: datetime | None = None


@dataclass(frozen=True)
class Class:
    shape: str
    submissions: list[Submission]
    notes: list[str]  # on what belongs to no submission


@contextmanager
def open_class(path: Path, module: str, skip: frozenset[Path] = frozenset()) -> Iterator[Class]:
    """The class at `path`, without the resolved paths in `skip`. It can be read until the block ends."""
    with ExitStack() as stack:
        try:
            if path.is_dir():
                root = tree.disk_folder(path.resolve(), skip)
            elif path.is_file():
                root = tree.open_zip(path.stem, stack.enter_context(path.open("rb")), stack)
            else:
                raise UsageError(f"{path}: no such folder or zip")
            found = _read_class(root, module, stack, packed=path.is_file())
        except Damaged as why:
            raise UsageError(f"{path}: {why}") from None
        except OSError as error:
            raise UsageError(f"{error.filename or path}: {error.strerror}") from None
        if not found.submissions:
            raise UsageError(
                f"{path}: no submissions found. A class has a folder, a zip or a .py file for each student; "
                "for one student's folder, use `headcheck check`."
            )
        if len(found.submissions) > MAX_SUBMISSIONS:
            raise UsageError(f"{path}: more than the limit of {MAX_SUBMISSIONS:,} submissions")
        yield found


def _read_class(root: Folder, module: str, stack: ExitStack, packed: bool) -> Class:
    notes = []
    for _ in range(MAX_WRAPPERS + 1):
        nodes, clutter = tree.without_clutter(root.children())
        hidden = [name for name in clutter if name not in ("__MACOSX", ".DS_Store") and name[:2] != "._"]
        notes += [f"Ignored: {listed(hidden)}."] if hidden else []
        shape = _shape(nodes)
        inner = _wrapped_class(nodes, module, stack, packed) if shape == "plain" else None
        if inner is None:
            break
        notes += [_stray(node) for node in nodes if not _may_be_work(node, module)]
        root = inner
    reader = {"canvas": _canvas, "moodle": _moodle, "gradescope": _gradescope}.get(shape)
    submissions, rest = reader(nodes) if reader else ([], nodes)
    if any(_is_project_file(node, module) for node in rest) and _is_one_project(nodes, module):
        return Class(shape, [], notes)
    for node in rest:
        if _may_be_work(node, module):
            submissions.append(_plain(node))
        else:
            notes.append(_stray(node))
    return Class(shape, _named_apart(submissions), notes)


def _stray(node: Node) -> str:
    return (
        f"{node.name} was left out: {node.why if isinstance(node, Unusable) else 'it is in no submission'}."
    )


def _shape(nodes: list[Node]) -> str:
    if any(_MOODLE.fullmatch(node.name) for node in nodes):
        return "moodle"
    if any(node.name == gradescope.METADATA for node in nodes):
        return "gradescope"
    marks = [_CANVAS.fullmatch(node.name) for node in nodes if not isinstance(node, Folder)]
    people = {(mark["name"], mark["user"]) for mark in marks if mark}
    # Plain names can look the same (`name_2026_01_31.zip`), but there one number has many names.
    return "canvas" if people and len(people) == len({user for _, user in people}) else "plain"


def _is_project_file(node: Node, module: str) -> bool:
    return split_version(node.name)[0] in (f"{module}.py", f"test_{module}.py", "conftest.py", "__init__.py")


def _is_one_project(nodes: list[Node], module: str) -> bool:
    """Whether these are one student's files, with nothing among them that could be another's."""
    return (
        not any(
            node.name not in _PROJECT_FOLDERS if isinstance(node, Folder) else tree.ARCHIVE.search(node.name)
            for node in nodes
        )
        and _shape(nodes) == "plain"
    )


def _may_be_work(node: Node, module: str) -> bool:
    if isinstance(node, Folder):
        return True
    if "/" in node.name or _is_project_file(node, module):
        return False
    if isinstance(node, Unusable) and "." not in node.name:
        return True  # a link to a folder
    code = node.name.lower().endswith((".py", ".py.txt", ".ipynb"))
    return bool(code or tree.ARCHIVE.search(node.name) or tree.FOREIGN_ARCHIVE.search(node.name))


def _wrapped_class(
    nodes: list[Node], module: str, stack: ExitStack, packed: bool, depth: int = 0
) -> Folder | None:
    """The only folder or zip among `nodes`, if it holds the class and is not itself one student's work."""
    candidates = [node for node in nodes if _may_be_work(node, module)]
    if len(candidates) != 1 or depth >= MAX_WRAPPERS:
        return None
    only = candidates[0]
    if isinstance(only, File) and tree.ARCHIVE.search(only.name):
        try:
            only, _ = tree.open_archive(only, stack)
        except Damaged:
            return None
    if not isinstance(only, Folder):
        return None
    inside, _ = tree.without_clutter(only.children())
    if _shape(inside) != "plain":
        return only
    work = [node for node in inside if _may_be_work(node, module) and node.name not in _PROJECT_FOLDERS]
    loose = [node for node in work if node.name.lower().endswith(".py")]
    bundles = len(work) - len(loose)
    if any(_is_project_file(node, module) or node.name in _PROJECT_FOLDERS for node in inside):
        return only if bundles > 2 else None
    named_as_class = re.search(r"(?i)submissions|class|export|download", only.name)
    named_as_tests = any("test" in node.name.lower() for node in loose)
    if bundles > 1 or (work and named_as_class) or (packed and len(work) > 1 and not named_as_tests):
        return only
    # One folder in one folder holds the class only if a class lies further down.
    return only if bundles == 1 and _wrapped_class(inside, module, stack, packed, depth + 1) else None


def _holding(name: str, nodes: list[Node]) -> Folder:
    return Folder(name, lambda: nodes)


def _plain(node: Node) -> Submission:
    if isinstance(node, Folder):
        return Submission(node.name, Person(node.name), node)
    name = tree.FOREIGN_ARCHIVE.sub("", tree.ARCHIVE.sub("", node.name))
    name = re.sub(r"(?i)\.(py(\.txt)?|ipynb)$", "", name)
    return Submission(name, Person(name), _holding(node.name, [node]))


def _canvas(nodes: list[Node]) -> tuple[list[Submission], list[Node]]:
    uploads: dict[str, list[tuple[re.Match[str], Node]]] = defaultdict(list)
    rest = []
    for node in nodes:
        if not isinstance(node, Folder) and (mark := _CANVAS.fullmatch(node.name)):
            uploads[mark["user"]].append((mark, node))
        else:
            rest.append(node)
    submissions = []
    for user, files in uploads.items():
        files.sort(key=lambda upload: int(upload[0]["upload"] or 0))  # of two with one name, the later counts
        name = files[0][0]["name"]
        folder = _holding(name, [replace(node, name=mark["file"] or node.name) for mark, node in files])
        late = any(mark["late"] for mark, _ in files)
        submissions.append(Submission(name, Person(name, canvas_id=user), folder, late))
    return submissions, rest


def _moodle(nodes: list[Node]) -> tuple[list[Submission], list[Node]]:
    parts: dict[Person, list[Node]] = defaultdict(list)
    rest = []
    for node in nodes:
        if mark := _MOODLE.fullmatch(node.name):
            part = replace(node, name=mark["file"]) if mark["file"] else node
            parts[Person(mark["name"], moodle_id=mark["user"])].append(part)
        else:
            rest.append(node)

    def merged(name: str, nodes: list[Node]) -> Folder:
        def children() -> list[Node]:
            return [
                child
                for node in nodes
                for child in (
                    node.children() if isinstance(node, Folder) and _MOODLE.fullmatch(node.name) else [node]
                )
            ]

        return Folder(name, children)

    return [Submission(who.name, who, merged(who.name, found)) for who, found in parts.items()], rest


def _gradescope(nodes: list[Node]) -> tuple[list[Submission], list[Node]]:
    metadata = next(node for node in nodes if node.name == gradescope.METADATA)
    if not isinstance(metadata, File):
        raise Damaged(f"{metadata.name} is not a regular file")
    entries = gradescope.read_metadata(metadata)
    submissions: list[Submission] = []
    rest = []
    for node in nodes:
        if isinstance(node, Folder) and _GRADESCOPE.fullmatch(node.name) and node.name in entries:
            entry = entries.pop(node.name)
            submissions += _submitters(entry, node)
        elif node is not metadata:
            rest.append(node)
    for name, entry in entries.items():
        absent = Unusable(name, f"{gradescope.METADATA} lists it, but the export has no such folder")
        submissions += _submitters(entry, _holding(name, [absent]))
    return submissions, rest


def _submitters(entry: gradescope.Entry, folder: Folder) -> Iterator[Submission]:
    """Each member of a group has the group's work as a submission."""
    for fields in entry.submitters or [{}]:
        name, sid, email = (printable(fields.get(key, "")).strip() for key in ("name", "sid", "email"))
        person = Person(name or email or folder.name, student_id=sid, email=email)
        yield Submission(person.name, person, folder, submitted=entry.created)


def _named_apart(submissions: list[Submission]) -> list[Submission]:
    """Sorted by name, with an id added wherever two share one."""
    shared = Counter(same_key(submission.name) for submission in submissions)
    taken = {key for key, count in shared.items() if count == 1}
    named = []
    for submission in submissions:
        if shared[same_key(submission.name)] > 1:
            tag = submission.person.tag
            name = base = f"{submission.name}_{tag}" if tag else submission.folder.name
            number = 1
            while same_key(name) in taken:
                number += 1
                name = f"{base} ({number})"
            taken.add(same_key(name))
            submission = replace(submission, name=name)
        named.append(submission)
    return sorted(named, key=lambda submission: same_key(submission.name))
