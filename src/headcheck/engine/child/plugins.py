"""Import the installed pytest plugins once, and forget those that have brought in the code under test."""

import contextlib
import importlib.metadata
import sys
from collections.abc import Collection

_packages: set[str] = set()  # of the plugins
_loaded: set[str] = set()  # the modules that importing them has added


def import_installed() -> None:
    """In the zygote."""
    before = set(sys.modules)
    for plugin in importlib.metadata.entry_points(group="pytest11"):
        _packages.add(plugin.module.partition(".")[0])
        with contextlib.suppress(Exception):  # a run that loads it will meet the error
            plugin.load()
    _loaded.update(sys.modules.keys() - before)


def forget_holders_of(modules: Collection[str]) -> None:
    """In a run: a plugin that holds the installed copy of one of these modules must be imported again."""
    if not _loaded.isdisjoint(modules):
        packages = _packages | {name.partition(".")[0] for name in modules}
        for name in _loaded:
            if name.partition(".")[0] in packages:
                sys.modules.pop(name, None)
