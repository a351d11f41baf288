"""Take a student's files, and any tests of their own, from a repository as it stands."""

from pathlib import Path, PurePosixPath

from headcheck.course.handin.draft import HandedIn
from headcheck.course.repository import MAX_DEPTH, Repository, RepositoryLayout
from headcheck.course.snapshot import MAX_BYTES, MAX_UNMENTIONED_BYTES, is_test_file
from headcheck.support.errors import UsageError
from headcheck.support.files import decode_source, read_bytes
from headcheck.support.names import listed
from headcheck.support.trees import is_work, walk

MAX_DATA_BYTES = 8 * 2**20  # of one file


def _roots(folder: Path, layout: RepositoryLayout) -> list[Path]:
    """The shallowest of the folders that have most of the student's files."""
    levels = [[folder]]
    while len(levels) < MAX_DEPTH and not any(
        layout.count_in(each) == len(layout.student_files) for each in levels[-1]
    ):
        inner = (path for each in levels[-1] for path in sorted(each.iterdir()))
        levels.append([path for path in inner if path.is_dir() and is_work(path) and not path.is_symlink()])
    most = max(layout.count_in(each) for level in levels for each in level)
    found = ([each for each in level if layout.count_in(each) == most] for level in levels)
    return next(filter(None, found))


def _read(paths: dict[str, Path], draft: HandedIn) -> dict[str, bytes]:
    """Code first, and then data while there is room."""
    files, room = {}, MAX_BYTES
    for name, path in sorted(
        paths.items(), key=lambda item: (item[1].suffix != ".py", item[1].stat().st_size)
    ):
        if (size := path.stat().st_size) <= min(room, MAX_DATA_BYTES):
            files[name], room = read_bytes(path), room - size
        elif path.suffix == ".py":
            raise UsageError(f"{path}: with this file the work is past the limit of {MAX_BYTES // 2**20} MiB")
        else:
            draft.doubt(f"{name} was left out: it is past the limits on size.")
    return {
        name: decode_source(data).encode() if name.endswith(".py") else data for name, data in files.items()
    }


def take(
    folder: Path, repository: Repository, module: str
) -> tuple[dict[str, bytes], dict[str, bytes], HandedIn]:
    """The student's files, their own tests, and both with the notes.

    Nothing is repaired, but that a lone file, as a platform leaves it, is put where its name belongs.
    """
    layout, course = repository.layout, repository.suite.files
    draft = HandedIn({}, module, layout=layout)
    root, *rivals = _roots(folder, layout)
    if rivals and layout.count_in(root):
        names = listed(path.relative_to(folder).as_posix() for path in (root, *rivals))
        draft.doubt(f"Each of {names} could be the repository, so none was marked. Hand in one.")
        return {}, {}, draft
    paths = layout.paths_in(root)
    for entry in layout.student_files:
        loose = root / entry.rpartition("/")[2]
        if not (root / entry).exists() and loose.is_file() and not loose.is_symlink():
            paths[entry] = loose
        elif not (root / entry).exists():
            draft.notes.append(f"{entry} was not handed in.")
    theirs = {name: path for name, path in paths.items() if is_test_file(path.name)}
    solution = _read({name: path for name, path in paths.items() if name not in theirs}, draft)

    edited = []
    for path in (*walk(root / layout.tests), *filter(Path.is_file, sorted(root.glob("test_*.py")))):
        name = path.relative_to(root).as_posix()
        if name in paths or path.is_symlink() or path.stat().st_size > MAX_UNMENTIONED_BYTES:
            continue
        if name not in course:
            theirs[name] = path
        elif (
            path.suffix == ".py"
            and decode_source(read_bytes(path)).split() != decode_source(course[name]).split()
        ):
            edited.append(name)
    if edited:
        draft.notes.append(
            f"The course's own {listed(edited)} counted in place of yours. Put new tests in new files."
        )
    tests = _read(theirs, draft)
    draft.files = {PurePosixPath(name): data for name, data in (solution | tests).items()}
    return solution, tests, draft
