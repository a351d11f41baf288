"""An edit to a test file changes the stamps of the tests that it can bear on, and of no others."""

import ast

import pytest

from headcheck.engine.caching.outline import Outline

FILE = """
import pytest
from hypothesis import given, strategies as st
from calc import add
CASES = [1, 2]
def helper(): return 1
@st.composite
def numbers(draw): return 1
def test_called(): pass
def test_it(): assert add(helper(), 1) and not test_called()
def test_other(): model.eval()
class Base:
    def test_inherited(self): pass
class TestOne(Base):
    limit = 1
    def test_method(self): pass
"""
IT, METHOD, INHERITED = ("test_it",), ("TestOne", "test_method"), ("TestOne", "test_inherited")
EVERY_TEST = {IT, METHOD, INHERITED}
OTHER_FILES = "other files"


def reach_of(edited):
    before, after = (Outline(ast.parse(text), own={"calc"}) for text in (FILE, edited))
    assert not before.reflects and before.effects() is None
    if after.reflects or after.effects():
        return OTHER_FILES
    return {test for test in EVERY_TEST if before.test(test) != after.test(test)}


@pytest.mark.parametrize(
    ("appended", "reach"),
    [
        ("# a comment", set()),
        ("def test_new(): helper()", set()),
        ("import json\nfrom calc import times\ndef test_new(): times(json)", set()),
        ("@pytest.mark.parametrize('a', [*CASES, *range(3)])\ndef test_new(a): pass", set()),
        ("@given(numbers().map(lambda a: add(a, a)))\ndef test_new(a): pass", set()),
        ("class TestTwo:\n    def test_new(self): pass", set()),
        ("    def test_new(self): pass", set()),
        ("def test_it(): pass", {IT}),
        ("def test_called(): return 1", {IT}),
        ("from json import dumps as add", {IT}),
        ("    def setup_method(self): pass", {METHOD, INHERITED}),
        ("    def test_inherited(self): pass", {INHERITED}),
        ("def setup_function(): pass", EVERY_TEST),
        ("pytestmark = pytest.mark.xfail", EVERY_TEST),
        ("@pytest.fixture(autouse=True)\ndef test_data(): pass", EVERY_TEST),
        ("from fixtures import database", EVERY_TEST),
        ("from calc import *", EVERY_TEST),
        ("add(1, 1)", OTHER_FILES),
        ("add.limit = 1", OTHER_FILES),
        ("CASES += [3]", OTHER_FILES),
        ("pytest_plugins = ['more']", OTHER_FILES),
        ("@pytest.mark.parametrize('a', [CASES.pop()])\ndef test_new(a): pass", OTHER_FILES),
        ("@register\ndef test_new(): pass", OTHER_FILES),
        ("from unittest import mock\nadd = mock.patch('calc.add').start()", OTHER_FILES),
        ("def test_new(): globals()['test' + 'it']()", OTHER_FILES),
    ],
)
def test_how_far_an_addition_reaches(appended, reach):
    assert reach_of(FILE + appended) == reach


def test_what_an_import_does_includes_the_functions_that_it_calls():
    text = f"{FILE}\n@pytest.mark.parametrize('a', [helper()])\ndef test_new(a): first"

    def effects(old, new):
        return Outline(ast.parse(text.replace(old, new)), own=()).effects()

    assert effects("", "") == effects("first", "second") == effects("model.eval()", "pass")
    assert effects("", "") != effects("helper(): return 1", "helper(): return 2")
