"""Giving handed-in files the names under which their author ran them."""

import re
import unicodedata
from collections import defaultdict
from pathlib import PurePosixPath

from headcheck.support.files import decode_source

Files = dict[PurePosixPath, bytes]

# What Canvas (`-1`), browsers (` (1)`), macOS (` copy`, ` 2`) and Windows (` - Copy`) add to a taken name.
_VERSION = re.compile(r"(?i)(?:-([1-9]\d?)| ?\((\d{1,3})\)|(?: -)? copy(?: \d{1,2})?| (\d))$")
_EXTENSION = re.compile(r"(?i)(\.tar\.gz|\.[^.]+)?$")
_PYTHON = re.compile(r"(?i)(\.py)+(\.txt)?$")
_TEST = re.compile(r"^[ \t]*(?:async[ \t]+)?def[ \t]+(test\w*)", re.MULTILINE)
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+([\w., \t]*)", re.MULTILINE)


def split_version(name: str) -> tuple[str, tuple[int, ...]]:
    """`test_heads-2 (1).py` is version (2, 1, 0) of `test_heads.py`. A copy is a backup, so it is earlier."""
    stem = _EXTENSION.sub("", name, count=1)
    extension = name[len(stem) :]
    version: tuple[int, ...] = (0,)
    while (mark := _VERSION.search(stem)) and mark.start():
        version = (int(next(filter(None, mark.groups()), "-1")), *version)
        stem = stem[: mark.start()]
    return stem + extension, version


def arrange(files: Files, module: str) -> tuple[Files, list[str], list[str]]:
    """The files as they will be graded, a note on each change, and those of the notes that are a guess."""
    layout = _Layout(files, module)
    layout.mend_extensions()
    layout.keep_latest_versions()
    layout.restore_data_names()
    layout.unwrap()
    layout.drop_build_folders()
    layout.name_tests()
    layout.tell_namesakes_apart()
    return layout.files, layout.notes, layout.doubts


class _Layout:
    def __init__(self, files: Files, module: str) -> None:
        self.files = dict(files)
        self.module = module
        self.notes: list[str] = []
        self.doubts: list[str] = []

    def sources(self) -> dict[PurePosixPath, str]:
        return {
            path: decode_source(data) for path, data in sorted(self.files.items()) if path.suffix == ".py"
        }

    def imported(self) -> set[str]:
        """Every name in an import statement."""
        statements = (found for text in self.sources().values() for found in _IMPORT.findall(text))
        return {word for found in statements for word in re.findall(r"\w+", " ".join(found))}

    def rename(self, path: PurePosixPath, name: str, why: str = "") -> None:
        target = path.with_name(name)
        if target == path:
            return
        others = [other for other in self.files if other != path]
        taken = {str(place).casefold() for other in others for place in (other, *other.parents)}
        while str(target).casefold() in taken:
            target = target.with_stem(target.stem + "_")
        self.files[target] = self.files.pop(path)
        self.notes.append(f"{path} was read as {target.name}{why}.")

    def mend_extensions(self) -> None:
        """`Heads.PY`, and the `heads.py.txt` that an editor saves."""
        for path in sorted(self.files):
            name = _PYTHON.sub(".py", path.name)
            for known in (f"{self.module}.py", "conftest.py"):
                if name.casefold().startswith(known[:-3].casefold()):
                    candidate = known[:-3] + name[len(known) - 3 :]
                    name = candidate if split_version(candidate)[0] == known else name
            if path.with_name(name) not in self.files:
                self.rename(path, name)

    def keep_latest_versions(self) -> None:
        sources = self.sources()
        versions: dict[PurePosixPath, list[PurePosixPath]] = defaultdict(list)
        for path in sorted(sources, key=lambda path: split_version(path.name)[1]):
            versions[path.with_name(split_version(path.name)[0])].append(path)
        for plain, paths in versions.items():
            tests = [set(_TEST.findall(sources[path])) for path in paths]
            disjoint = all(tests) and sum(map(len, tests)) == len(set().union(*tests))
            if len(paths) > 1 and plain not in paths and disjoint and plain.stem != f"test_{self.module}":
                continue  # test_part-1.py and test_part-2.py are parts, not versions
            *older, latest = paths
            for path in older:
                del self.files[path]
                self.notes.append(f"{path} was left out: {latest.name} is a later version.")
            self.rename(latest, plain.name)

    def restore_data_names(self) -> None:
        """`cases-1.json` is `cases.json` only if the code asks for the one and not for the other."""
        code = "\n".join(self.sources().values())
        for path in sorted(self.files, key=lambda path: split_version(path.name)[1]):
            plain = split_version(path.name)[0]
            if path.suffix != ".py" and plain in code and path.name not in code:
                self.files[path.with_name(plain)] = self.files[path]
                self.notes.append(f"{path} was read as {plain}.")

    def unwrap(self) -> None:
        """Drop the folders around everything, down to one that the code imports by name."""
        packages = self.imported() - {self.module}
        while len({path.parts[0] for path in self.files}) == 1:
            first = next(iter(self.files))
            top = PurePosixPath(first.parts[0])
            package = top.name in packages or (top / "__init__.py" in self.files and top.name != self.module)
            if first == top or (package and not all(path.parts[1:2] == top.parts for path in self.files)):
                return
            self.files = {path.relative_to(top): data for path, data in self.files.items()}

    def drop_build_folders(self) -> None:
        """The engine passes over these, so say that it does."""
        built = {up for path in self.files for up in path.parents if up.name in ("build", "dist")}
        self.files = {path: data for path, data in self.files.items() if built.isdisjoint(path.parents)}
        self.notes += [f"{folder} was left out: it is a build folder." for folder in sorted(built)]

    def tell_namesakes_apart(self) -> None:
        """pytest refuses two test files of one name outside packages, and only one module is marked."""
        first: dict[str, PurePosixPath] = {}
        for path in sorted(self.files, key=lambda path: (len(path.parts), path)):
            if path.suffix != ".py" or first.setdefault(path.name, path) == path:
                continue
            if path.stem == self.module:
                self.notes.append(f"{path} was left out: {first[path.name]} is marked in its place.")
                if self.files.pop(path) != self.files[first[path.name]]:
                    self.doubts.append(self.notes[-1])
            elif _collected(path) and path.with_name("__init__.py") not in self.files:
                name = f"test_{path.stem.removeprefix('test_')}_{len(self.notes) + 2}.py"
                self.rename(path, name, f", as {first[path.name]} has its name")

    def name_tests(self) -> None:
        """Rename files of tests that pytest would pass over, or could not import."""
        imported = self.imported()
        suites = [
            path
            for path, text in self.sources().items()
            if _TEST.search(text) and path.stem not in (self.module, "conftest", "__init__")
        ]
        some_collected = any(map(_collected, suites))
        for path in suites:
            if _collected(path) or (path.stem in imported and some_collected):
                continue
            if some_collected and "test" not in path.stem.casefold():
                self.notes.append(f"{path} has tests that were not run: its name does not begin with test_.")
                continue
            plain = unicodedata.normalize("NFKD", path.stem).encode("ascii", "ignore").decode()
            stem = re.sub(r"\W+", "_", plain).strip("_").lower()
            self.rename(path, f"test_{stem.removeprefix('test_')}.py", ", so that pytest collects it")


def _collected(path: PurePosixPath) -> bool:
    return "." not in path.stem and (path.stem.startswith("test_") or path.stem.endswith("_test"))
