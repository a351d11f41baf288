"""Find the implementation by what it defines, and give it the name and shape that the assignment asks for."""

import difflib
from collections.abc import Collection
from functools import partial
from pathlib import PurePosixPath

from headcheck.course.handin import syntax
from headcheck.course.handin.draft import HandedIn
from headcheck.course.handin.names import is_collected
from headcheck.course.handin.relinking import make_absolute, relink, renaming
from headcheck.support.names import fold, listed

INIT = "__init__.py"


def home(draft: HandedIn) -> PurePosixPath | None:
    """The least deeply nested file or package that has the module's name."""
    for path in draft.python():
        if path.stem == draft.module and path.parent.name != draft.module:
            return path
        if path.name == INIT and path.parent.name == draft.module:
            inner = path.with_name(f"{draft.module}.py")
            return inner if inner in draft.files and not draft.body(path) else path.parent
    return next((path for path in draft.python() if path.stem == draft.module), None)


def within(draft: HandedIn, place: PurePosixPath) -> list[PurePosixPath]:
    """The Python files of a module or package."""
    return [path for path in draft.python() if path.is_relative_to(place)]


def is_for_tests(draft: HandedIn, path: PurePosixPath) -> bool:
    """Whether a file belongs to the tests, and so is no part of the implementation."""
    return path.name == "conftest.py" or is_collected(path) or draft.has_tests(path)


def _move(draft: HandedIn, moves: dict[PurePosixPath, PurePosixPath], names: dict[str, str]) -> None:
    """Move files, and make every import of the old `names` follow them."""
    route = renaming(names, draft)
    for path in draft.python():
        relink(draft, path, route)
    moved = {new: draft.files.pop(old) for old, new in moves.items()}
    for path, data in moved.items():
        draft.add(path, data)


def _package_of(draft: HandedIn, path: PurePosixPath) -> PurePosixPath:
    """The outermost package below the submission's top that holds a file, or else the file itself."""
    packages = [folder for folder in path.parents[:-1] if folder / INIT in draft.files]
    return packages[-1] if packages else path


def _imported_by(draft: HandedIn, paths: list[PurePosixPath]) -> set[str]:
    """Every part of every dotted name that these files import."""
    names = (name for path in paths for name in syntax.imported_as(draft.body(path)).values())
    return {part for name in names for part in name.split(".")}


def _gather(draft: HandedIn, files: list[PurePosixPath]) -> None:
    """Make a package of modules that lie loose in one folder, with those that they import."""
    folder, module = files[0].parent, draft.module
    loose = [path for path in draft.python() if path.parent == folder and not is_for_tests(draft, path)]
    files = files + [path for path in loose if path.name == INIT]
    while more := [path for path in loose if path not in files and path.stem in _imported_by(draft, files)]:
        files += more
    package = folder if folder.name == module else folder / module
    names = {path.stem: f"{module}.{path.stem}" for path in files if path.name != INIT}
    _move(draft, {path: package / path.name for path in files}, names)
    draft.files.setdefault(package / INIT, b"")
    said = listed(sorted(map(str, files)))
    draft.notes.append(
        f"{said} were read as the package {module}. Hand in a folder {module}/ with its {INIT}."
    )


def _adopt(draft: HandedIn, places: list[PurePosixPath]) -> None:
    """Give the module's name to the one file or package, or the several modules, that define its names."""
    module, [place, *others] = draft.module, places
    if others or (place in draft.files and (place.parent.name == module or _imports_beside(draft, place))):
        return _gather(draft, places)
    target = place.with_name(f"{module}.py" if place in draft.files else module)
    moves = {path: target / path.relative_to(place) for path in draft.files if path.is_relative_to(place)}
    _move(draft, moves, {place.stem: module})
    draft.notes.append(f"{place} was read as {target.name}. Hand it in, and import it, under that name.")


def _imports_beside(draft: HandedIn, path: PurePosixPath) -> bool:
    """Whether a file has a relative import, which works only in a package."""
    return any(getattr(node, "level", 0) for node in syntax.imports(draft.body(path)))


def locate(draft: HandedIn, earns_points: bool) -> None:
    """Where nothing has the module's name, or only the stubs do, take what defines the assignment's names.

    What the tests import beside the module itself is their oracle, and is left alone.
    """
    found = home(draft)
    present = within(draft, found) if found else []
    outside = [path for path in draft.python() if path not in present and not is_for_tests(draft, path)]
    outside = [path for path in outside if path.stem not in {*draft.modules} - {draft.module}]
    tests = [path for path in draft.python() if is_for_tests(draft, path)]
    if proper := [path for path in tests if draft.imports_module(path)]:
        oracles = _imported_by(draft, proper) - {part for name in draft.modules for part in name.split(".")}
        outside = [path for path in outside if earns_points and path.stem not in oracles]
    places = list(dict.fromkeys(_package_of(draft, path) for path in outside if draft.written_in([path])))
    only_stubs = any(map(draft.is_stubs, present)) and not draft.written_in(present)
    if not places or (found and not only_stubs):
        return
    counts = [len(draft.written_in(within(draft, place))) for place in places]
    rivals = sum(counts) > len(draft.written_in(outside))
    loose = all(place in draft.files and place.parent == places[0].parent for place in places)
    if len(places) > 1 and (rivals or not loose):
        tested = _imported_by(draft, tests)
        if len(chosen := [place for place in places if place.stem in tested]) != 1:
            return draft.doubt(
                f"{' or '.join(map(str, places[:5]))} could be your {draft.module}.py, so none was marked. "
                "Give that name to the one that counts."
            )
        places = chosen
    if found:
        draft.notes.append(f"{found} was left out: it holds only the stubs.")
        draft.files = {path: data for path, data in draft.files.items() if not path.is_relative_to(found)}
    _adopt(draft, places)


def move_tests_out(draft: HandedIn, package: PurePosixPath) -> None:
    """Move tests from inside the package, which the mutants replace as a whole, to a folder beside it."""
    inside = [
        path for path in within(draft, package) if is_for_tests(draft, path) and not draft.written_in([path])
    ]
    inside = [path for path in inside if path != package / INIT]
    folders = {path.parent for path in inside if not draft.written_in(within(draft, path.parent))} - {package}
    inside += [path for path in draft.files if path not in inside and not folders.isdisjoint(path.parents)]
    for path in inside:
        if path.suffix == ".py":
            make_absolute(draft, path, package)
        draft.add(package.parent / path.relative_to(package), draft.files.pop(path))
    if inside:
        draft.notes.append(
            f"The tests in {package}/ were read as if beside it. Move them out of the package."
        )


def import_from_the_top(draft: HandedIn) -> None:
    """Make tests import from the module itself what they import from a part that only theirs has.

    While the mutants run, only the reference's modules exist.
    """
    found = home(draft)
    inside = {path.stem for path in within(draft, found)} if found else set()
    helpers = [path for path in draft.python() if path.stem not in (draft.module, *draft.modules, "__init__")]
    # A lone module may import its definitions from files beside it. Tests must not go to those directly.
    beside = {path.stem for path in helpers if not is_for_tests(draft, path) and draft.written_in([path])}
    beside &= _imported_by(draft, within(draft, found)) - inside if found else set()

    def route(forwarded: Collection[str], name: str) -> str:
        moved = renaming(dict.fromkeys([draft.module, *forwarded], draft.module), draft)(name)
        parts = moved.split(".")
        theirs = parts[0] == draft.module and moved not in draft.modules and parts[-1] in inside
        return draft.module if theirs else moved

    for path in draft.python():
        if is_for_tests(draft, path) and not (found and path.is_relative_to(found)):
            forwarded = () if draft.imports_module(path) else beside
            if relink(draft, path, partial(route, forwarded)):
                draft.notes.append(
                    f"The imports in {path} were read as imports of {draft.module}. Write them so."
                )


def supply_names(draft: HandedIn, place: PurePosixPath, asked: Collection[str]) -> list[tuple[str, str]]:
    """Let the properties import each name in `asked`, so that one that is absent costs only its own.

    Returns the absent names that seem to be there under another spelling, each with that spelling.
    """
    entry = place if place in draft.files else place / INIT
    bound = {path: set[str]().union(*map(syntax.binds, draft.body(path))) for path in within(draft, place)}
    if "*" in bound[entry] or "__getattr__" in bound[entry] or not syntax.tree_of(draft.source(entry)):
        return []
    defined = {
        node.name: path
        for path in bound
        for node in draft.body(path)
        if isinstance(node, syntax.FunctionOrClass)
    }
    spare = {fold(name): name for name in defined if name not in draft.public and not name.startswith("_")}
    top = {name for name, module in draft.public.items() if module == draft.module}
    lines, misspelt, absent, exported = [], [], [], []
    for name in sorted({*asked, *(defined.keys() & top)} - bound[entry] - {p.stem for p in bound}):
        if theirs := name if name in defined else spare.get(fold(name)):
            parts = defined[theirs].relative_to(entry.parent).with_suffix("").parts
            inner = ".".join(part for part in parts if part != "__init__")
            lines.append(
                f"{name} = {theirs}"
                if defined[theirs] == entry
                else f"from .{inner} import {theirs} as {name}"
            )
            if theirs == name:
                exported.append(name)
            else:
                draft.notes.append(f"{theirs} was read as {name}. Give it that name.")
        else:
            lines.append(f"def {name}(*arguments, **keywords): raise NotImplementedError")
            absent.append(name)
            misspelt += [
                (name, spare[close]) for close in difflib.get_close_matches(fold(name), spare, 1, 0.75)
            ]
    if lines and (exported or draft.written_in(bound)):
        draft.files[entry] = "\n".join([draft.source(entry), *lines, ""]).encode()
        if exported:
            draft.notes.append(f"{entry} was read as if it imported {listed(exported)}. Add those imports.")
        if absent:
            draft.notes.append(f"{place} has no {listed(absent)}, which counted as not written yet.")
    return misspelt
