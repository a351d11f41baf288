"""Reading notebooks and scripts, with nothing run."""

import json
import random
from pathlib import Path, PurePosixPath

import pytest

from headcheck.course.assignment import load_assignment
from headcheck.course.handin import splitting
from headcheck.course.handin.notebooks import Notebook
from headcheck.course.handin.prepare import repair
from headcheck.course.handin.repairs import without_magics, without_runners

EXAMPLE = Path(__file__).parents[2] / "examples" / "intervals"
INTERVALS = load_assignment(EXAMPLE)
SCRIPT = """\
import math, random
import matplotlib.pyplot as plt
CASES = []
for n in range(3):
    CASES.append(n)
x = train()
def merge(x):
    return math.floor(x)
plt.plot(x)
random.seed(1)
def test_merge():
    assert merge(random.choice(CASES)) >= 0
"""


def repaired(files):
    draft, _ = repair({PurePosixPath(name): text.encode() for name, text in files.items()}, INTERVALS)
    return {str(path): data.decode() for path, data in draft.files.items()}, draft.told()


def numbered(source):
    return {number: line for number, line in enumerate(source.splitlines(), 1) if line}


def test_each_half_keeps_what_it_needs_on_its_own_lines():
    lines = numbered(SCRIPT)
    assert numbered(splitting.implementation_of(SCRIPT, ["merge"], "m")) == {n: lines[n] for n in (1, 7, 8)}
    assert numbered(splitting.tests_of(SCRIPT, {"merge": "m"})) == {
        1: "from m import merge; import math, random",
        **{n: lines[n] for n in (3, 4, 5, 10, 11, 12)},
    }


def test_only_what_python_rejects_is_taken_for_a_magic():
    kept = 'text = """\n!ls\n"""\nrest = (7\n  % 2)\n'
    source = f"{kept}if text:\n    !echo it's \\\n  more\nfiles = !ls\n%time y = 1\n"
    assert without_magics(source) == (f"{kept}if text:\n    pass\n\npass\ny = 1\n", [7, 9, 10])


def test_a_guarded_runner_and_a_function_called_main_stay():
    source = "import unittest\ndef main(): pass\nmain()\nif __name__ == '__main__':\n    unittest.main()\n"
    assert without_runners(source) == (source, [])


@pytest.mark.parametrize("name", ["/etc/a.py", "../../a.py", "C:\\Users\\a.py", "~/a.py", "'/content/a.py'"])
def test_a_cell_writes_nothing_outside_the_work(name):
    found = Notebook()
    found.write(name, "x")
    assert found.written == {PurePosixPath("a.py"): "x\n"}


def test_work_in_the_right_shape_is_not_touched():
    files = {
        "intervals.py": (EXAMPLE / "reference.py").read_text("utf-8"),
        "tests/test_a.py": "import intervals\ndef merge(x): return x\ndef test_a(): assert merge(intervals)",
        "tests/conftest.py": "",
        "old.py": "def merge(x): return x",
    }
    assert repaired(files) == (files, [])


def test_an_oracle_of_the_tests_is_not_taken_for_the_implementation():
    tests = "import intervals, slow\ndef test_a(): assert intervals.merge([]) == slow.merge([])"
    files = {"slow.py": "def merge(x): return x", "test_a.py": tests}
    assert repaired(files) == (files, [])


def test_files_stand_before_a_notebook():
    cells = [
        {"cell_type": "code", "source": text, "metadata": {}} for text in (SCRIPT, "%%file intervals.py\n1")
    ]
    files = {"intervals.py": "def merge(x): return x", "test_a.py": "import intervals\ndef test_a(): pass"}
    found, notes = repaired(files | {"a.ipynb": json.dumps({"nbformat": 4, "metadata": {}, "cells": cells})})
    assert found == files
    assert notes[0] == "The intervals.py that a.ipynb writes was left out: another was handed in beside it."


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"nbformat": 9}', '{"nbformat": 4, "metadata": {}, "cells": [1]}', "[" * 100_000],
)
def test_a_damaged_notebook_is_noted(text):
    assert repaired({"a.ipynb": text}) == (
        {},
        ["a.ipynb was left out: it is damaged, or is not a notebook. Download it again."],
    )


def test_no_mixture_of_names_and_code_crashes_the_repairs():
    pieces = [
        *SCRIPT.split("\n"),
        SCRIPT,
        "def merge(x): return x",
        "def covers(): pass",
        "def test_a(): merge(1)",
    ]
    pieces += [
        "from . import a",
        "from ..b import *",
        "import intervals.b as c, a.b",
        "from a import merge; import b",
    ]
    pieces += [
        "from __future__ import annotations",
        "!ls",
        "\0",
        "\f",
        "é = 'é'; import a",
        "# In[1]:",
        "@a\nclass B: pass",
    ]
    pieces += [
        "%%writefile a/b.py",
        "%%writefile intervals",
        "1" + "+1" * 5000,
        "def length(): raise NotImplementedError",
    ]
    folders = ["", "", "a/", "intervals/", "intervals/tests/", "a/intervals/", "b.py/"]
    names = [
        "a.py",
        "b.py",
        "intervals.py",
        "__init__.py",
        "test_a.py",
        "conftest.py",
        "a.ipynb",
        "é.ipynb",
        ".py",
    ]
    draw, changed = random.Random(0), 0
    for _ in range(400):
        files = {}
        for name in (draw.choice(folders) + draw.choice(names) for _ in range(draw.randint(1, 5))):
            texts = ["\n".join(draw.choices(pieces, k=draw.randint(0, 3))) for _ in range(2)]
            cells = [{"cell_type": "code", "source": text, "metadata": {}} for text in texts]
            files[name] = (
                json.dumps({"nbformat": 4, "metadata": {}, "cells": cells}) if "ipynb" in name else texts[0]
            )
        found, notes = repaired(files)
        assert found == files or notes, files
        changed += found != files
    assert changed > 100
