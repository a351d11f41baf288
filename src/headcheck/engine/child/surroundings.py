"""Move a process into its slot's private folder: working directory, temporary files and import path."""

import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hypothesis.configuration

from headcheck.engine.child import plugins, subprocesses
from headcheck.engine.model import CodeUnderTest, Suite
from headcheck.engine.workspace import Workspace
from headcheck.sandbox.hooks import words_of
from headcheck.support.trees import remove_tree

_SOURCE = Path(subprocesses.__file__).read_text("utf-8")
# `python -I`, `python -E`, `env -i`, and a shell command that sets or removes the variable.
_IGNORES_THE_PATH = re.compile(
    r"""python[\w.]*["']?(\s+(-[XW]\s*\S+|-[a-zA-Z]+))*?\s+-[bBdOPqsSuv]*[IE]"""
    r"|\benv\s+(-i?\s|--ignore-environment)|(unset|-u)\s+PYTHONPATH|PYTHONPATH=(?!\S*\$\{?PYTHONPATH)"
)
_redirections: list[subprocesses.Redirection] = []  # one, in a project's run
_installed: set[str] = set()  # the project's packages that this Python would find without the copy


def enter(space: Workspace, suite: Suite, subject: CodeUnderTest, native: bool) -> None:
    """Do so for this process and, in a project's run, for those that its tests start."""
    os.chdir(space.start)
    tempfile.tempdir = os.environ["TMPDIR"] = str(space.temp)
    if os.name == "nt":
        os.environ["TEMP"] = os.environ["TMP"] = str(space.temp)
    hypothesis.configuration.set_hypothesis_home_dir(space.temp)
    roots = [space.root / path for path in suite.import_roots]
    if native:
        plugins.forget_holders_of(subject.paths)
        _redirect_subprocesses(space, subject, roots)
    else:
        os.environ["USERPROFILE" if os.name == "nt" else "HOME"] = str(space.temp)
        sys.dont_write_bytecode = True
    sys.path[:0] = map(str, roots)
    sys.argv[:] = ["pytest"]
    # multiprocessing would import our main module again in each process that it spawns.
    sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec("pytest.__main__", None)


def _redirect_subprocesses(space: Workspace, subject: CodeUnderTest, roots: list[Path]) -> None:
    def is_on_the_path(name: str, file: Path) -> bool:
        module = file.parent if file.name == "__init__.py" else file.with_suffix("")
        return any(root.joinpath(*name.split(".")) == module for root in roots)

    files = {name: space.root / path for name, path in subject.paths.items()}
    mapped = {name: str(file) for name, file in files.items() if not is_on_the_path(name, file)}
    packages = {name.partition(".")[0] for name in files}
    _installed.update(name for name in packages if name in sys.modules or importlib.util.find_spec(name))
    terms = [str(space.site), *map(str, roots)], str(space.private), mapped
    guarded = None if space.ledger.supervised.exists() else str(space.folder)
    script, text = (
        space.site / "sitecustomize.py",
        f"{_SOURCE}\nRedirection{terms!r}.customize_site({guarded!r})\n",
    )
    if not script.exists() or script.read_text("utf-8") != text:
        remove_tree(space.site)  # with its bytecode
        space.site.mkdir()
        script.write_text(text, "utf-8")
    redirection = subprocesses.Redirection(*terms)
    redirection.install()
    os.environ["PYTHONPATH"] = redirection.environment(os.environ)["PYTHONPATH"]
    _redirections[:] = [redirection]


def may_bypass(command: Any, environment: Mapping[Any, Any] | None) -> bool:
    """Might this command import the installed project, in spite of the redirection?"""
    if not _redirections:
        return False
    words = words_of(command)
    covered = _redirections[0].covers(os.environ if environment is None else environment)
    line = " ".join([_first_line(words[0]), *words])
    # Another Python may have the project installed, even if this one has not.
    return bool(
        (not covered or _IGNORES_THE_PATH.search(line)) and (_installed or sys.executable not in line)
    )


def _first_line(program: str) -> str:
    """The `#!` line of a script."""
    try:
        with Path(shutil.which(program) or "").open("rb") as file:
            line = file.readline(256)
    except (OSError, ValueError):
        return ""
    return os.fsdecode(line) if line.startswith(b"#!") else ""
