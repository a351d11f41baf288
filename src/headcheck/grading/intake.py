"""List the submissions in a class's folder or zip, in any platform's shape, without opening them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from headcheck.course.handin.names import split_version
from headcheck.grading import canvas, gradescope, moodle, tree
from headcheck.grading.people import Person, Submission
from headcheck.grading.tree import Damaged, File, Folder, Node, Unusable
from headcheck.support.errors import UsageError
from headcheck.support.names import listed, same_key

MAX_SUBMISSIONS = 20_000
MAX_WRAPPERS = 4

Shape = Literal["plain", "canvas", "moodle", "gradescope"]

_PROJECT_FOLDERS = {"test", "tests", "src", "python"}
_REPOSITORY_FILES = {"pyproject.toml", "setup.py", "requirements.txt", "uv.lock", "README.md"}
_STUDENTS_FILE = re.compile(r"test_.*\.py|.*\.ipynb")


@dataclass(frozen=True)
class Download:
    """A class's download."""

    shape: Shape
    submissions: list[Submission]
    notes: list[str]  # on what belongs to no submission


@contextmanager
def open_class(
    path: Path,
    modules: Collection[str],
    skip: frozenset[Path] = frozenset(),
    canvas_ids: Collection[str] = (),
) -> Iterator[Download]:
    """The class at `path`, without the resolved paths in `skip`. It can be read until the block ends.

    `modules` name the implementation, or each of a repository's student files.
    `canvas_ids` are those on the roster, which settle a file name that can be read in two ways.
    """
    with ExitStack() as stack:
        try:
            if path.is_dir():
                root = tree.disk_folder(path.resolve(), skip)
            elif path.is_file():
                root = tree.open_zip(path.stem, stack.enter_context(path.open("rb")), stack)
            else:
                raise UsageError(f"{path}: no such folder or zip")
            found = _read_class(root, modules, stack, path.is_file(), canvas_ids)
        except Damaged as why:
            raise UsageError(f"{path}: {why}") from None
        except OSError as error:
            raise UsageError(f"{error.filename or path}: {error.strerror}") from None
        if not found.submissions:
            raise UsageError(
                f"{path}: no submissions found. A class has a folder, a zip or one file for each student; "
                "for one student's folder, use `headcheck check`."
            )
        if len(found.submissions) > MAX_SUBMISSIONS:
            raise UsageError(f"{path}: more than the limit of {MAX_SUBMISSIONS:,} submissions")
        yield found


def _read_class(
    root: Folder, modules: Collection[str], stack: ExitStack, packed: bool, canvas_ids: Collection[str]
) -> Download:
    notes = []
    for _ in range(MAX_WRAPPERS + 1):
        nodes, clutter = tree.without_clutter(root.children())
        hidden = [name for name in clutter if name not in ("__MACOSX", ".DS_Store") and name[:2] != "._"]
        notes += [f"Ignored: {listed(hidden)}."] if hidden else []
        shape = _shape(nodes)
        inner = _wrapped_class(nodes, modules, stack, packed) if shape == "plain" else None
        if inner is None:
            break
        notes += [_stray(node) for node in nodes if not _may_be_work(node, modules)]
        root = inner
    submissions, rest = _by_platform(shape, nodes, canvas_ids)
    if _is_one_project(nodes, modules):
        return Download(shape, [], notes)
    for node in rest:
        if _may_be_work(node, modules):
            submissions.append(_plain(node))
        else:
            notes.append(_stray(node))
    return Download(shape, _named_apart(submissions), notes)


def _stray(node: Node) -> str:
    return (
        f"{node.name} was left out: {node.why if isinstance(node, Unusable) else 'it is in no submission'}."
    )


def _shape(nodes: list[Node]) -> Shape:
    if moodle.is_download(nodes):
        return "moodle"
    if any(node.name == gradescope.METADATA for node in nodes):
        return "gradescope"
    return "canvas" if canvas.is_download(nodes) else "plain"


def _by_platform(
    shape: Shape, nodes: list[Node], canvas_ids: Collection[str]
) -> tuple[list[Submission], list[Node]]:
    """The submissions that are named as the platform names them, and the other nodes."""
    match shape:
        case "canvas":
            return canvas.submissions(nodes, canvas_ids)
        case "moodle":
            return moodle.submissions(nodes)
        case "gradescope":
            return gradescope.submissions(nodes)
    return [], nodes


def _is_project_file(node: Node, modules: Collection[str]) -> bool:
    names = [name for stem in modules for name in (f"{stem}.py", f"test_{stem}.py")]
    return split_version(node.name)[0] in (*names, "conftest.py", "__init__.py")


def _is_one_project(nodes: list[Node], modules: Collection[str]) -> bool:
    """Whether these are one student's files or repository, with nothing among them that is another's."""
    ours = {*modules, *_PROJECT_FOLDERS}
    if _shape(nodes) != "plain" or not any(
        _is_project_file(node, modules) or node.name in ours for node in nodes
    ):
        return False
    return not any(_holds_work(node, modules) for node in nodes if node.name not in ours)


def _holds_work(node: Node, modules: Collection[str], depth: int = 3) -> bool:
    """Whether it is an archive, or a folder with tests, a notebook or the assignment's module in it."""
    if not isinstance(node, Folder):
        return bool(tree.ARCHIVE.search(node.name)) and depth > 1
    inside = tree.without_clutter(node.children())[0]
    names = [each.name for each in inside]
    if any(name.removesuffix(".py") in modules or _STUDENTS_FILE.fullmatch(name) for name in names):
        return node.name not in ("notebooks", "scripts")
    return depth > 1 and any(_holds_work(each, modules, depth - 1) for each in inside)


def _may_be_work(node: Node, modules: Collection[str]) -> bool:
    if isinstance(node, Folder):
        return True
    if "/" in node.name or _is_project_file(node, modules):
        return False
    if isinstance(node, Unusable) and "." not in node.name:
        return True  # a link to a folder
    code = node.name.lower().endswith((".py", ".py.txt", ".ipynb"))
    return bool(code or tree.ARCHIVE.search(node.name) or tree.FOREIGN_ARCHIVE.search(node.name))


def _wrapped_class(
    nodes: list[Node], modules: Collection[str], stack: ExitStack, packed: bool, depth: int = 0
) -> Folder | None:
    """The only folder or zip among `nodes`, if it holds the class and is not itself one student's work."""
    candidates = [node for node in nodes if _may_be_work(node, modules)]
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
    ours = {*modules, *_PROJECT_FOLDERS}
    work = [node for node in inside if _may_be_work(node, modules) and node.name not in ours]
    loose = [node for node in work if node.name.lower().endswith((".py", ".ipynb"))]
    bundles = len(work) - len(loose)
    if any(_is_project_file(node, modules) or node.name in ours | _REPOSITORY_FILES for node in inside):
        return only if sum(_holds_work(node, modules) for node in work) > 1 else None
    named_as_class = re.search(r"(?i)submissions|class|export|download", only.name)
    named_as_tests = any("test" in node.name.lower() for node in loose)
    if bundles > 1 or (work and named_as_class) or (packed and len(work) > 1 and not named_as_tests):
        return only
    # One folder in one folder holds the class only if a class lies further down.
    return only if bundles == 1 and _wrapped_class(inside, modules, stack, packed, depth + 1) else None


def _plain(node: Node) -> Submission:
    if isinstance(node, Folder):
        return Submission(node.name, Person(node.name), node)
    name = tree.FOREIGN_ARCHIVE.sub("", tree.ARCHIVE.sub("", node.name))
    name = re.sub(r"(?i)\.(py(\.txt)?|ipynb)$", "", name)
    return Submission(name, Person(name), tree.folder_of(node.name, [node]))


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
