"""Make the Python processes that a test starts import the private copy, and not the installed project.

This file is also their `sitecustomize`, so that the same holds for the processes that they start. It
therefore imports nothing that a bare interpreter has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class Redirection:
    """Puts the copy's folders on the PYTHONPATH of each new process, whatever environment it is given.

    `entries` begins with the folder that holds this file. `mapped` has the files of the modules that no
    entry leads to.
    """

    def __init__(self, entries: "list[str]", private: str, mapped: "dict[str, str]") -> None:
        self.entries, self.private, self.mapped = entries, private, mapped

    def environment(self, given: "Mapping[Any, Any]") -> "dict[str, str]":
        """The environment with our entries. Only those that a test points into its own folder come first."""
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        theirs = [entry for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]
        first = [entry for entry in theirs if entry.startswith(self.private) or not os.path.isabs(entry)]  # noqa: PTH117
        return variables | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([*first, *self.entries, *theirs]))}

    def covers(self, given: "Mapping[Any, Any]") -> bool:
        return self.entries[0] in str(given.get("PYTHONPATH", "")).split(os.pathsep)

    def install(self) -> None:
        """Patch each way in which this process can give a new one an environment."""
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            if hasattr(os, name):
                setattr(os, name, self._redirected(getattr(os, name)))
        if "subprocess" in sys.modules:
            self._patch(sys.modules["subprocess"])

    def _redirected(self, start: "Any") -> "Any":
        def start_redirected(path: "Any", argv: "Any", env: "Any", **named: "Any") -> "Any":
            return start(
                path, argv, env if env is None or self.covers(env) else self.environment(env), **named
            )

        return start_redirected

    def _patch(self, subprocess: "ModuleType") -> None:
        import functools

        construct = subprocess.Popen.__init__

        @functools.wraps(construct)
        def construct_redirected(process: object, *arguments: "Any", **named: "Any") -> None:
            given = os.environ if named.get("env") is None else named["env"]
            if len(arguments) < 11 and not self.covers(given):  # the eleventh is `env`
                named["env"] = self.environment(given)
            construct(process, *arguments, **named)

        subprocess.Popen.__init__ = construct_redirected

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        """An import hook for the new process: it finds `mapped`, and patches `subprocess` once that loads."""
        if name in self.mapped:
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, self.mapped[name])
        if name != "subprocess":
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_patch(module: "ModuleType") -> None:
            load(module)
            self._patch(module)

        spec.loader.exec_module = load_and_patch
        return spec  # type: ignore[no-any-return]

    def customize_site(self, guarded: "str | None") -> None:
        """Take effect in a new process, and then run the `sitecustomize` that this one hides.

        `guarded` is the workspace's folder, if it has no supervisor and so needs the Python guard.
        """
        if guarded:
            try:
                from pathlib import Path

                from headcheck.sandbox import hooks
            except ImportError:  # another Python, which is then a program like any other
                pass
            else:
                hooks.install(Path(guarded), guards_children=True)
        self.install()
        sys.meta_path.insert(0, self)
        sys.path[:] = [entry for entry in sys.path if entry != self.entries[0]]
        ours = sys.modules.pop("sitecustomize")
        try:
            __import__("sitecustomize")
        except ImportError:
            sys.modules["sitecustomize"] = ours
