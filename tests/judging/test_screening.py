"""What can be told of a suite by reading it."""

import pytest

from headcheck.course.screening import asserts_something, reads_the_clock, sentences

CHECKS = [
    "assert x",
    "assert f()",
    "assert False",
    "raise E",
    "self.assertEqual(a, b)",
    "with Raises(E): f()",
]
CHECKS += ["from np import assert_close as near", "assert ().count(1)"]
NO_CHECKS = [
    "f(1)",
    "assert True",
    "assert 1 == 1",
    "from np import assert_close",
    "import a as b",
    "assert (",
    "\0",
]


@pytest.mark.parametrize("code", CHECKS + NO_CHECKS)
def test_a_suite_needs_a_check_that_could_fail(code):
    files = {"a.py": b"(", "a.txt": b"assert x", "b.py": code.encode()}
    assert asserts_something(files) is (code in CHECKS)


def test_a_propertys_sentence_is_its_docstring_on_one_line():
    code = (
        b'def helper(): "no"\ndef test_a():\n    """One\n    two."""\nclass T:\n    def test_b(self): pass\n'
    )
    assert sentences({"t.py": code}) == {("t.py", "test_a"): "One two.", ("t.py", "test_b"): ""}


def test_a_line_of_shapes_is_a_property_with_no_sentence():
    code = b"test_a = headcheck.tests(f)\ntest_b = tests(f)\ntest_c = other(f)\nhelper = tests(f)\n"
    assert sentences({"t.py": code}) == {("t.py", "test_a"): "", ("t.py", "test_b"): ""}


CLOCKS = ["import os, time as t", "import datetime", "from time import time_ns", "from datetime import date"]
CLOCKS += ["os.getpid()", "from os import getpid", "def f():\n    import time"]
NO_CLOCKS = ["time = 3  # import time", "h.time", "from os import path", "import os"]


@pytest.mark.parametrize("code", CLOCKS + NO_CLOCKS)
def test_the_clock_is_told_by_what_is_imported(code):
    assert reads_the_clock({"a.py": b"x = 1", "b.py": code.encode()}) is (code in CLOCKS)
