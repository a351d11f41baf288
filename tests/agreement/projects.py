"""Hypothesis strategies for small projects made of habits, and for edits to them."""

import dataclasses
import json
from dataclasses import dataclass
from string import Template

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from .habits import ALL, HABITS, PREAMBLE

# A project takes seconds to run, and is small enough to read without shrinking.
SLOW = settings(
    database=None, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)


@dataclass(frozen=True)
class Piece:
    """One habit in a project."""

    habit: str
    n: int = 0
    strong: bool = True
    file: str = "a"  # which test file has its tests
    tested: bool = True  # if not, the project has its function and not its tests
    reworded: bool = False  # its function is written another way


@dataclass(frozen=True)
class Project:
    pieces: tuple
    sources: str = "src"
    tests: str = "tests"
    in_monorepo: bool = False  # pytest's settings and the conftest file are in the folder above
    comment: str = ""  # at the top of each Python file, and in the README

    def _texts(self, piece, outside):
        """A function that fills in one of the piece's templates."""
        b = 3 * piece.strong
        return lambda text: Template(text).substitute(n=piece.n, B=b, DOTS="." * b, OUTSIDE=outside)

    def files(self, outside):
        """The text of each file, by its path from the root."""
        top = f"{self.comment}\n" * bool(self.comment)
        preamble = Template(PREAMBLE).substitute(DEPTH=int(self.tests != "."), SOURCES=self.sources)
        code, conftest = f"{self.sources}/shop/calc.py", f"{self.tests}/conftest.py"
        if self.in_monorepo:
            conftest = "../conftest.py"
        files = {
            "README.md": top,
            f"{self.sources}/shop/__init__.py": "",
            code: f"{top}import functools\n",
            f"{self.tests}/test_a.py": f"{top}{preamble}def test_imports():\n    assert calc\n",
        }
        for piece in self.pieces:
            habit, fill = ALL[piece.habit], self._texts(piece, outside)
            files[code] += fill(habit.code.replace("a + b", "(a + b)") if piece.reworded else habit.code)
            if piece.tested:
                tests = f"{self.tests}/test_{piece.file}.py"
                files[tests] = f"{files.get(tests, top + preamble)}{fill(habit.tests)}\n"
                if habit.conftest:
                    start = files.get(conftest, "import pytest\nfrom shop import calc\n")
                    files[conftest] = f"{start}{fill(habit.conftest)}\n"
                files |= {fill(path): fill(text) for path, text in habit.files.items()}
        options = sorted({option for piece in self.pieces for option in ALL[piece.habit].options})
        above = "project/" if self.in_monorepo else ""
        pytest = (
            f"[tool.pytest.ini_options]\npythonpath = {json.dumps([above + self.sources, above + '.'])}\n"
            f"addopts = {json.dumps(options)}\n"
        )
        ours = f"[tool.headcheck]\nsource = {json.dumps(code)}\n"
        if self.in_monorepo:
            return files | {"../pyproject.toml": pytest, "pyproject.toml": ours}
        files["pyproject.toml"] = pytest + ours
        return files

    def variables(self):
        return {
            self._texts(piece, "")(name): self._texts(piece, "")(value)
            for piece in self.pieces
            for name, value in ALL[piece.habit].variables.items()
        }

    def with_piece(self, index, **changes):
        pieces = list(self.pieces)
        pieces[index] = dataclasses.replace(pieces[index], **changes)
        return dataclasses.replace(self, pieces=tuple(pieces))


def pieces(n, habits):
    often = st.sampled_from([True, True, True, False])
    return st.builds(Piece, st.sampled_from(habits), st.just(n), often, st.sampled_from("ab"), often)


@st.composite
def projects(draw, habits=tuple(HABITS), most=3):
    chosen = tuple(draw(pieces(n, habits)) for n in range(draw(st.integers(1, most))))
    folders = draw(st.sampled_from(["src", "."])), draw(st.sampled_from(["tests", "."]))
    return Project(chosen, *folders, in_monorepo=draw(st.sampled_from([False, False, False, True])))


@st.composite
def edits(draw, project, habits=tuple(HABITS)):
    """The project after one edit. Most are a change of one number, wherever its habit keeps it."""
    index = draw(st.integers(0, len(project.pieces) - 1))
    piece, others = project.pieces[index], project.pieces[:index] + project.pieces[index + 1 :]
    new = draw(pieces(max(known.n for known in project.pieces) + 1, habits))
    choices = [
        *[project.with_piece(index, strong=not piece.strong)] * 5,
        project.with_piece(index, tested=not piece.tested),
        project.with_piece(index, file="b" if piece.file == "a" else "a"),
        project.with_piece(index, reworded=not piece.reworded),
        project.with_piece(index, habit=new.habit),
        dataclasses.replace(project, pieces=(*project.pieces, new)),
        dataclasses.replace(project, pieces=(new, *others)),
        dataclasses.replace(project, comment=f"{project.comment}#"),
    ]
    return choices[draw(st.integers(0, len(choices) - 1))]


@st.composite
def histories(draw, habits=tuple(HABITS), most=3):
    """A project, and the same project after an edit."""
    project = draw(projects(habits, most))
    return project, draw(edits(project, habits))
