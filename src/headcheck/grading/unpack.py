"""Read one submission within limits, out of its archives and the folders around it."""

import hashlib
import re
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from headcheck.course.handin.draft import FileTree, HandedIn
from headcheck.course.handin.names import drop_build_folders, restore_names, split_version, unwrap
from headcheck.course.repository import RepositoryLayout
from headcheck.grading import tree
from headcheck.grading.tree import Damaged, File, Folder, Node, Unusable
from headcheck.support.errors import HarnessError, HeadcheckError
from headcheck.support.trees import is_under

MAX_FILE_BYTES = 8 * 2**20
MAX_TOTAL_BYTES = 32 * 2**20
MAX_FILES = 1000
MAX_ENTRIES = 20_000
MAX_FOLDER_DEPTH = 20
MAX_ARCHIVE_DEPTH = 3
MAX_ARCHIVES = 20
MAX_NAME_BYTES = 200
MAX_PATH_BYTES = 700

_READING = threading.Lock()  # a class's submissions share its archive, and its position in the file
_DOCUMENT = re.compile(r"(?i)\.(pdf|docx?|pptx?|odt|pages|rtf|mp4|mov)$")


class Unopenable(HeadcheckError):
    """The submission cannot be graded as it is. It gets no grade, and the message says why."""


@dataclass(frozen=True)
class Unpacked:
    """The files to grade, and a note on each thing that was renamed or left out."""

    files: FileTree
    notes: list[str]
    incomplete: bool = False  # what was left out may be part of the work; the first note says what

    @property
    def digest(self) -> str:
        """SHA-256 of the files' names and contents."""
        digest = hashlib.sha256()
        for path, data in sorted(self.files.items()):
            digest.update(f"{path}\0{len(data)}\0".encode() + data)
        return digest.hexdigest()


def unpack(submission: Folder, module: str, layout: RepositoryLayout | None = None) -> Unpacked:
    """The work in `submission`, which for a folder on disk is `tree.disk_folder(path)`.

    Raises `Unopenable` for a fault in the submission, and `HarnessError` for one in our copy of it.
    """
    reader = _Reader(layout)
    try:
        with _READING:
            reader.read(submission.children(), PurePosixPath(), archives=0)
    except OSError as error:
        raise HarnessError(f"cannot read {error.filename or 'the submission'}: {error.strerror}") from None
    draft = HandedIn(reader.files, module, notes=reader.notes, doubts=reader.unread_code)
    if layout is None:
        restore_names(draft)
        unwrap(draft)
        drop_build_folders(draft)
    if draft.doubts and not any(path.suffix.lower() in (".py", ".ipynb") for path in draft.files):
        raise Unopenable(" ".join(draft.doubts[:3]))
    return Unpacked(draft.files, draft.told(), bool(draft.doubts))


@dataclass
class _Reader:
    layout: RepositoryLayout | None
    files: FileTree = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unread_code: list[str] = field(default_factory=list)  # the notes on what may have held the work
    entries: int = 0
    total_bytes: int = 0
    opened: int = 0
    archive_bytes: int = 0

    def read(self, nodes: list[Node], where: PurePosixPath, archives: int) -> None:
        nodes, clutter = tree.without_clutter(nodes)
        if self.layout and _is_repository(nodes, self.layout):
            return self._read_repository(nodes, where, archives, self.layout)
        self.entries += len(nodes) + len(clutter)
        if self.entries > MAX_ENTRIES:
            raise Unopenable(f"It has more than the limit of {MAX_ENTRIES:,} files and folders.")
        taken: set[str] = set()
        for node in self._newest_archives(nodes, where):
            path = where / node.name
            if isinstance(node, Unusable):
                self._leave_out(path, node.why)
            elif len(node.name.encode()) > MAX_NAME_BYTES or len(str(path).encode()) > MAX_PATH_BYTES:
                self._leave_out(path, "its name is too long")
            elif len(path.parts) > MAX_FOLDER_DEPTH:
                self._leave_out(path, f"it lies more than {MAX_FOLDER_DEPTH} folders deep")
            elif isinstance(node, Folder):
                self.read(node.children(), where / _free(node.name, taken), archives)
            elif tree.ARCHIVE.search(node.name):
                self._read_archive(node, where, taken, archives)
            elif tree.FOREIGN_ARCHIVE.search(node.name):
                self._leave_out(path, "only zip, tar and tar.gz archives are opened")
            elif _DOCUMENT.search(node.name) or (self.layout and not node.name.endswith(".py")):
                continue
            elif node.size > MAX_FILE_BYTES:
                self._leave_out(path, f"it is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
            else:
                self._read_file(node, where / _free(node.name, taken), archives)

    def _read_repository(
        self, nodes: list[Node], root: PurePosixPath, archives: int, layout: RepositoryLayout
    ) -> None:
        """Only the student's files and the tests are read, so that checkpoints and logs cost nothing."""
        wanted, pending, data = (*layout.student_files, layout.tests), [("", nodes)], []
        for folder, found in pending:
            for node in tree.without_clutter(found)[0]:
                path = folder + node.name
                on_the_way = is_under(path, wanted) or any(is_under(each, [path]) for each in wanted)
                if not (on_the_way or (not folder and path.endswith(".py"))):
                    continue
                self.entries += 1
                if self.entries > MAX_ENTRIES or len(path.encode()) > MAX_PATH_BYTES:
                    raise Unopenable(
                        f"{path} is past the limit on the number of files, or on a path's length."
                    )
                if isinstance(node, Folder):
                    pending.append((f"{path}/", node.children()))
                elif isinstance(node, Unusable):
                    if layout.is_students(path):
                        self._leave_out(root / path, node.why)
                elif path.endswith(".py"):
                    self._read_file(node, root / path, archives)
                else:
                    data.append((node, path))
        for file, path in sorted(data, key=lambda pair: (not layout.is_students(pair[1]), pair[0].size)):
            if (
                file.size <= min(MAX_FILE_BYTES, MAX_TOTAL_BYTES - self.total_bytes)
                and len(self.files) < MAX_FILES
            ):
                self._read_file(file, root / path, archives)
            elif layout.is_students(path):
                self._leave_out(root / path, "it is past the limits on size")

    def _newest_archives(self, nodes: list[Node], where: PurePosixPath) -> list[Node]:
        """`nodes` without the archives that a resubmission (`work-1.zip`) replaces."""
        archives = [node for node in nodes if isinstance(node, File) and tree.ARCHIVE.search(node.name)]
        archives.sort(key=lambda node: split_version(node.name)[1])
        newest = {split_version(node.name)[0]: node for node in archives}
        old = set()
        for node in archives:
            if (kept := newest[split_version(node.name)[0]]) is not node:
                self.notes.append(f"{where / node.name} was left out: {kept.name} is a later version.")
                old.add(id(node))
        return [node for node in nodes if id(node) not in old]

    def _read_archive(self, file: File, where: PurePosixPath, taken: set[str], archives: int) -> None:
        if archives >= MAX_ARCHIVE_DEPTH:
            return self._leave_out(where / file.name, f"archives are opened {MAX_ARCHIVE_DEPTH} deep at most")
        self.opened += 1
        if self.opened > MAX_ARCHIVES:
            raise Unopenable(f"It has more than the limit of {MAX_ARCHIVES} archives.")
        with ExitStack() as stack:
            try:
                folder, size = tree.open_archive(file, stack)
            except Damaged as why:
                return self._leave_out(where / file.name, str(why))
            self.archive_bytes += size
            if self.archive_bytes > tree.MAX_ARCHIVE_BYTES:
                raise Unopenable(f"Its archives are past the limit of {tree.MAX_ARCHIVE_BYTES // 2**20} MiB.")
            self.read(folder.children(), where / _free(folder.name, taken), archives + 1)

    def _read_file(self, file: File, path: PurePosixPath, archives: int) -> None:
        if len(self.files) >= MAX_FILES:
            raise Unopenable(f"It has more than the limit of {MAX_FILES:,} files.")
        self.total_bytes += file.size
        if self.total_bytes > MAX_TOTAL_BYTES:
            raise Unopenable(f"It unpacks to more than the limit of {MAX_TOTAL_BYTES // 2**20} MiB.")
        try:
            with tree.reading(file) as stream:
                self.files[path] = stream.read(file.size + 1)
        except Damaged as why:
            if archives:
                raise Unopenable(f"{path} cannot be read: {why}.") from None
            raise HarnessError(
                f"{path} in the class's zip cannot be read: {why}; download it again"
            ) from None

    def _leave_out(self, path: PurePosixPath, why: str) -> None:
        self.notes.append(f"{path} was left out: {why}.")
        self.unread_code.append(self.notes[-1])


def _has(nodes: list[Node], path: str) -> bool:
    first, _, rest = path.partition("/")
    named = [node for node in nodes if node.name == first]
    return any(not rest or (isinstance(node, Folder) and _has(node.children(), rest)) for node in named)


def _is_repository(nodes: list[Node], layout: RepositoryLayout) -> bool:
    """Whether the student's files are here, and not in a folder that merely has their package's name."""
    here = sum(_has(nodes, entry) for entry in layout.student_files)
    if here in (0, len(layout.student_files)):
        return here > 0
    inner = (node.children() for node in nodes if isinstance(node, Folder))
    return all(sum(_has(each, entry) for entry in layout.student_files) <= here for each in inner)


def _free(name: str, taken: set[str]) -> str:
    """`name`, as any file system can hold it; numbered as a later version if its folder has one already."""
    path = PurePosixPath(re.sub(r'[<>:"\\|?*]', "_", name))
    free, number = path.name, 0
    while free.casefold() in taken:
        number += 1
        free = f"{path.stem} ({number}){path.suffix}"
    taken.add(free.casefold())
    return free
