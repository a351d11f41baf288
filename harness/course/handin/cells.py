"""Turn a submission's notebooks, and their exports, into the files that the same code would be."""

import ast
import re
from pathlib import PurePosixPath

from headcheck.course.handin import syntax
from headcheck.course.handin.draft import Draft
from headcheck.course.handin.names import holds_tests
from headcheck.course.handin.notebooks import NotANotebook, Notebook, read_export, read_notebook
from headcheck.course.handin.splitting import add_tests, implementation_of


def _take_notebooks(draft: Draft) -> dict[PurePosixPath, Notebook]:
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


def _add_written(draft: Draft, path: PurePosixPath, notebook: Notebook) -> None:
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


def _add_cells(draft: Draft, path: PurePosixPath, script: str, files: list[PurePosixPath]) -> list[str]:
    """Add a script's definitions and its tests, and return the new files' names.

    An export counts as a file. A notebook gives only the half that the other `files` lack.
    """
    body, exported, made = syntax.statements(script), path.suffix == ".py", []
    if draft.written(body) and (exported or not draft.written_in(files)):
        others = " ".join(map(draft.source, files))
        defined = {
            node.name for node in body if isinstance(node, syntax.Definition) and not syntax.is_test(node)
        }
        wanted = {*draft.public, *defined.intersection(re.findall(r"\w+", others))}
        target = path.with_suffix(".py")
        if target in draft.files and draft.is_stubs(target):
            del draft.files[target]
        made.append(draft.add(target, implementation_of(script, wanted, draft.module).encode()))
    if any(map(syntax.is_test, body)) and (exported or not any(map(draft.has_own_tests, files))):
        made.append(add_tests(draft, path, script))
    return [file.name for file in made]


def unpack_notebooks(draft: Draft) -> None:
    """Replace each notebook and export by files, with a note on each."""
    notebooks = _take_notebooks(draft)
    for path, notebook in notebooks.items():
        _add_written(draft, path, notebook)
    files = draft.python()
    for path, notebook in sorted(notebooks.items(), key=lambda item: item[0].suffix != ".py"):
        files = [file for file in files if file in draft.files]
        if made := _add_cells(draft, path, notebook.script, files):
            note = f"{path} was read as {' and '.join(made)}, without its shell lines, its magics, and code "
            note += "that no definition or test needs."
            if path.suffix == ".py":
                files = draft.python()
            else:
                note += " Line numbers count through its code cells."
            draft.notes.append(note)
        elif not notebook.written:
            body = syntax.statements(notebook.script)
            checks = any(isinstance(node, ast.Assert) for top in body for node in ast.walk(top))
            tell = draft.doubt if checks and not any(map(draft.has_tests, files)) else draft.notes.append
            tell(
                f"{path} was left out: it has no test_ function, and no definition, that your .py files lack."
            )
        for number, code in notebook.invalid.items():
            if holds_tests(code) or {*re.findall(r"(?:def|class) +(\w+)", code)} & {*draft.public}:
                draft.doubt(f"Code cell {number} of {path} was left out: it is not valid Python.")
