"""The things that a result can depend on. Each is written `kind:name`, and stored so."""

import enum
from collections.abc import Iterable
from pathlib import PurePath


class Kind(enum.StrEnum):
    """A path is relative if it lies in the suite's tree, and absolute if not."""

    # Seen by a run
    CONTENT = "content"  # of a file, or the entries of a folder
    EXISTENCE = "existence"  # of a path, and whether it is a folder
    IMPORT = "import"  # a Python file that was imported or collected
    PROBED_IMPORT = "probed-import"  # a file of the code under test, whose probes tell the rest
    MODULE = "module"  # the last name of a module that was looked for, whether or not it was found
    NATIVE = "native"  # a path of the tree that was opened without Python; "" is any but a Python file
    VARIABLE = "variable"  # of the environment; "" is all of them
    PRELOAD_VARIABLE = "preload-variable"  # one that the warm parent's imports read
    INSTALLED = "installed"  # a package or module in site-packages, which may be edited there
    NAMES = "names"  # a pattern for the files that pytest would collect
    UNSEEN = "unseen"  # a process, a connection or a database driver, whose reads cannot be followed
    # Added by the judge
    FUNCTION = "function"  # one of `reach.units`
    TEST = "test"  # a test function, with all of its file that can bear on it
    TREE = "tree"  # every file of the suite

    def of(self, name: str = "") -> str:
        return f"{self}:{name}"


def split(dependency: str) -> tuple[Kind, str]:
    """The inverse of `Kind.of`. What is of no known kind was forged by a test, and counts as unseen."""
    kind, _, name = dependency.partition(":")
    try:
        return Kind(kind), name
    except ValueError:
        return Kind.UNSEEN, name


def without(dependencies: Iterable[str], *kinds: Kind) -> frozenset[str]:
    """Those that are of none of these kinds."""
    return frozenset(dependency for dependency in dependencies if split(dependency)[0] not in kinds)


def whole_files(dependencies: Iterable[str]) -> frozenset[str]:
    """The same dependencies, with each imported file of the tree counting as a whole, not test by test."""
    return frozenset(
        Kind.CONTENT.of(name) if kind is Kind.IMPORT and not PurePath(name).is_absolute() else kind.of(name)
        for kind, name in map(split, without(dependencies, Kind.TEST))
    )
