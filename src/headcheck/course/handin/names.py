"""Give handed-in files the names under which their author ran them."""

import re
import unicodedata
from collections import defaultdict
from pathlib import PurePosixPath

from headcheck.course.handin.draft import HandedIn
from headcheck.course.snapshot import is_test_file

# What Canvas (`-1`), browsers (` (1)`), macOS (` copy`, ` 2`) and Windows (` - Copy`) add to a taken name.
_VERSION = re.compile(r"(?i)(?:-([1-9]\d?)| ?\((\d{1,3})\)|(?: -)? copy(?: \d{1,2})?| (\d))$")
_EXTENSION = re.compile(r"(?i)(\.tar\.gz|\.[^.]+)?$")
_PYTHON = re.compile(r"(?i)(\.py)+(\.txt)?$")
_TEST = re.compile(r"^[ \t]*(?:async[ \t]+)?def[ \t]+(test\w*)", re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+([\w., \t]*)", re.MULTILINE)


def split_version(name: str) -> tuple[str, tuple[int, ...]]:
    """A file's plain name and its version: `test_heads-2 (1).py` is (2, 1, 0) of `test_heads.py`.

    A copy is a backup, so its version is earlier than the original's.
    """
    stem = _EXTENSION.sub("", name, count=1)
    extension = name[len(stem) :]
    version: tuple[int, ...] = (0,)
    while (mark := _VERSION.search(stem)) and mark.start():
        version = (int(next(filter(None, mark.groups()), "-1")), *version)
        stem = stem[: mark.start()]
    return stem + extension, version


def restore_names(draft: HandedIn) -> None:
    """Undo what editors, browsers and platforms do to file names. A second call changes nothing."""
    _mend_extensions(draft)
    _keep_latest_versions(draft)
    _restore_data_names(draft)


def is_collected(path: PurePosixPath) -> bool:
    """Whether pytest looks for tests in a file of this name, and can import it."""
    return "." not in path.stem and is_test_file(f"{path.stem}.py")


def identifier(stem: str) -> str:
    """A file's stem as a name that Python can import: `Mes éssais` gives `mes_essais`."""
    plain = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    return re.sub(r"\W+", "_", plain).strip("_").lower()


def holds_tests(source: str) -> bool:
    """Whether text has a test function in it, even if it is not valid Python."""
    return bool(_TEST.search(source))


def _sources(draft: HandedIn) -> dict[PurePosixPath, str]:
    return {path: draft.source(path) for path in sorted(draft.python())}


def _imported(draft: HandedIn) -> set[str]:
    """Every name in an import statement."""
    statements = (found for text in _sources(draft).values() for found in _IMPORT.findall(text))
    return {word for found in statements for word in re.findall(r"\w+", " ".join(found))}


def _rename(draft: HandedIn, path: PurePosixPath, name: str, why: str = "") -> None:
    target = path.with_name(name)
    if target == path:
        return
    target = draft.add(target, draft.files.pop(path))
    draft.notes.append(f"{path} was read as {target.name}{why}.")


def _mend_extensions(draft: HandedIn) -> None:
    """Restore `heads.py` from `Heads.PY`, and from the `heads.py.txt` that an editor saves."""
    for path in sorted(draft.files):
        name = _PYTHON.sub(".py", path.name)
        for known in (f"{draft.module}.py", "conftest.py"):
            if name.casefold().startswith(known[:-3].casefold()):
                candidate = known[:-3] + name[len(known) - 3 :]
                name = candidate if split_version(candidate)[0] == known else name
        if path.with_name(name) not in draft.files:
            _rename(draft, path, name)


def _keep_latest_versions(draft: HandedIn) -> None:
    """Of `test_heads.py` and `test_heads-1.py`, keep the second under the name of the first."""
    sources = _sources(draft)
    versions: dict[PurePosixPath, list[PurePosixPath]] = defaultdict(list)
    for path in sorted(sources, key=lambda path: split_version(path.name)[1]):
        versions[path.with_name(split_version(path.name)[0])].append(path)
    for plain, paths in versions.items():
        tests = [set(_TEST.findall(sources[path])) for path in paths]
        disjoint = all(tests) and sum(map(len, tests)) == len(set().union(*tests))
        if len(paths) > 1 and plain not in paths and disjoint and plain.stem != f"test_{draft.module}":
            continue  # test_part-1.py and test_part-2.py are parts, not versions
        *older, latest = paths
        for path in older:
            del draft.files[path]
            draft.notes.append(f"{path} was left out: {latest.name} is a later version.")
        if latest != plain:  # a platform or a browser numbered it, so there is nothing to tell its author
            draft.add(plain, draft.files.pop(latest))


def _restore_data_names(draft: HandedIn) -> None:
    """Copy `cases-1.json` to `cases.json`, if the code asks for the second and not for the first."""
    code = "\n".join(_sources(draft).values())
    for path in sorted(draft.files, key=lambda path: split_version(path.name)[1]):
        plain = split_version(path.name)[0]
        asked_for = path.suffix != ".py" and plain in code and path.name not in code
        if asked_for and draft.files.get(path.with_name(plain)) != draft.files[path]:
            draft.files[path.with_name(plain)] = draft.files[path]


def unwrap(draft: HandedIn) -> None:
    """Drop the folders around everything, down to one that the code imports by name."""
    packages = _imported(draft) - {draft.module}
    while len({path.parts[0] for path in draft.files}) == 1:
        first = next(iter(draft.files))
        top = PurePosixPath(first.parts[0])
        wraps_module = top.name == draft.module and top / f"{draft.module}.py" in draft.files
        package = top.name in packages or (top / "__init__.py" in draft.files and not wraps_module)
        if first == top or (package and not all(path.parts[1:2] == top.parts for path in draft.files)):
            return
        draft.files = {path.relative_to(top): data for path, data in draft.files.items()}


def drop_build_folders(draft: HandedIn) -> None:
    """Leave out `build` and `dist` with a note, as the engine would pass over them in silence."""
    built = {up for path in draft.files for up in path.parents if up.name in ("build", "dist")}
    draft.files = {path: data for path, data in draft.files.items() if built.isdisjoint(path.parents)}
    draft.notes += [f"{folder} was left out: it is a build folder." for folder in sorted(built)]


def tell_namesakes_apart(draft: HandedIn) -> None:
    """Keep one implementation, and rename test files that share a name, which pytest refuses."""
    first: dict[str, PurePosixPath] = {}
    for path in sorted(draft.files, key=lambda path: (len(path.parts), path)):
        if path.suffix != ".py" or first.setdefault(path.name, path) == path:
            continue
        if path.stem == draft.module and path.parent.name != draft.module:
            draft.notes.append(f"{path} was left out: {first[path.name]} is marked in its place.")
            if draft.files.pop(path) != draft.files[first[path.name]]:
                draft.doubts.append(draft.notes[-1])
        elif is_collected(path) and path.with_name("__init__.py") not in draft.files:
            name = f"test_{path.stem.removeprefix('test_')}_{len(draft.notes) + 2}.py"
            _rename(draft, path, name, f", as {first[path.name]} has its name")


def name_tests(draft: HandedIn) -> None:
    """Rename files of tests that pytest would pass over, or could not import."""
    imported = _imported(draft)
    suites = [
        path
        for path, text in _sources(draft).items()
        if _TEST.search(text) and path.stem not in (draft.module, "conftest", "__init__")
    ]
    some_collected = any(map(is_collected, suites))
    for path in suites:
        if is_collected(path) or (path.stem in imported and some_collected):
            continue
        if some_collected and "test" not in path.stem.casefold():
            draft.notes.append(f"{path} has tests that were not run: its name does not begin with test_.")
            continue
        stem = identifier(path.stem)
        _rename(draft, path, f"test_{stem.removeprefix('test_')}.py", ", so that pytest collects it")
