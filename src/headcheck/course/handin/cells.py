"""Turn a submission's notebooks, and their exports, into the files that the same code would be."""

import ast
import re
from collections import defaultdict
from pathlib import PurePosixPath

from headcheck.course.handin import syntax
from headcheck.course.handin.draft import HandedIn
from headcheck.course.handin.names import holds_tests, split_version
from headcheck.course.handin.notebooks import NotANotebook, Notebook, read_export, read_notebook
from headcheck.course.handin.splitting import add_tests, implementation_of


def _take_notebooks(draft: HandedIn) -> dict[PurePosixPath, Notebook]:
    """Take the notebooks out of the files, and the exports that are more than a helper module."""
    found = {}
    for path in sorted(draft.files):
        if path.suffix.lower() == ".ipynb":
            try:
                found[path] = read_notebook(draft.files.pop(path))
            except NotANotebook:
                draft.doubt(f"{path} was left out: it is damaged, or is not a notebook. Download it again.")
        elif path.suffix == ".py" and (export := read_export(draft.source(path))):
            defines = draft.written(syntax.statements(export.script))
            if export.written or defines or holds_tests(export.script):
                found[path] = export
                del draft.files[path]
    return found


def _add_written(draft: HandedIn, path: PurePosixPath, notebook: Notebook) -> None:
    """Add the files that `%%writefile` cells hold. One that was also handed in stands, unless it is stubs."""
    for name, text in notebook.written.items():
        target = path.parent / name
        if target in draft.files and draft.is_stubs(target):
            del draft.files[target]
        if draft.is_free(target):
            draft.files[target] = text.encode()
            draft.notes.append(f"{target} was taken from a %%writefile cell of {path}.")
        elif target not in draft.files or draft.source(target).split() != text.split():
            draft.doubt(f"The {name} that {path} writes was left out: another was handed in beside it.")


def _add_cells(
    draft: HandedIn, path: PurePosixPath, script: str, files: list[PurePosixPath]
) -> list[PurePosixPath]:
    """Add a script's definitions and its tests, and return the new files.

    An export counts as a file. A notebook gives only the half that the other `files` lack.
    """
    body, exported, made = syntax.statements(script), path.suffix == ".py", []
    if draft.written(body) and (exported or not draft.written_in(files)):
        others = " ".join(map(draft.source, files))
        defined = {
            node.name
            for node in body
            if isinstance(node, syntax.FunctionOrClass) and not syntax.is_test(node)
        }
        wanted = {*draft.public, *defined.intersection(re.findall(r"\w+", others))}
        target = path.with_suffix(".py")
        if target in draft.files and draft.is_stubs(target):
            del draft.files[target]
        made.append(draft.add(target, implementation_of(script, wanted, draft.module).encode()))
    if any(map(syntax.is_test, body)) and (exported or not any(map(draft.has_own_tests, files))):
        made.append(add_tests(draft, path, script))
    return made


def _note_what_is_left(draft: HandedIn, path: PurePosixPath, notebook: Notebook) -> None:
    """Note the cells that may be work, and that no file has."""
    loose = [
        node for node in syntax.statements(notebook.script) if not isinstance(node, syntax.FunctionOrClass)
    ]
    checks = any(isinstance(node, ast.Assert) for top in loose for node in ast.walk(top))
    if checks and not any(map(draft.has_own_tests, draft.python())):
        draft.doubt(f"The assert lines of {path} were left out: they are in no test_ function.")
    for number, code in notebook.invalid.items():
        if holds_tests(code) or {*re.findall(r"(?:def|class) +(\w+)", code)} & {*draft.public}:
            draft.doubt(f"Code cell {number} of {path} was left out: it is not valid Python.")


def unpack_notebooks(draft: HandedIn) -> None:
    """Replace each notebook and export by files, with a note on each.

    Exports come first. Of `hw.ipynb` and `hw (1).ipynb`, the first gives only what the second lacks.
    """
    notebooks = _take_notebooks(draft)
    paths = sorted(
        notebooks, key=lambda path: (path.suffix == ".py", split_version(path.name)[1]), reverse=True
    )
    for path in paths:
        _add_written(draft, path, notebooks[path])
    files = draft.python()
    versions: dict[str, list[PurePosixPath]] = defaultdict(list)
    for path in paths:
        later = versions[split_version(path.name)[0]]
        made = _add_cells(draft, path, notebooks[path].script, [p for p in files + later if p in draft.files])
        (files if path.suffix == ".py" else later).extend(made)
        if made:
            read = "" if made == [path] else f" as {' and '.join(file.name for file in made)},"
            lines = "" if path.suffix == ".py" else " Line numbers count through its code cells."
            draft.notes.append(
                f"{path} was read{read} without its shell lines, its magics, and the code that no definition "
                f"or test needs.{lines}"
            )
        elif not notebooks[path].written:
            draft.notes.append(
                f"{path} was left out: it has no test or definition that the other files lack."
            )
    for path in paths:
        _note_what_is_left(draft, path, notebooks[path])
