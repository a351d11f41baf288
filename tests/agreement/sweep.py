"""The properties on 2,000 projects, for `tox -e agreement`. pytest collects this file only by name."""

import random

import pytest
from hypothesis import given, seed, settings

from .projects import SLOW, histories
from .properties import (
    agrees_with_pytest,
    cache_changes_nothing,
    division_changes_nothing,
    matches_pytest,
    quick_kills_are_exact,
)

PROJECTS = 2000


def draw_histories():
    """Pairs of a project and an edit to it, in which no project occurs twice."""
    drawn, seen = [], set()

    @seed(0)
    @settings(SLOW, max_examples=2 * PROJECTS)
    @given(histories())
    def draw(history):
        texts = {repr((project.files(""), project.variables())) for project in history}
        if len(texts) == 2 and seen.isdisjoint(texts):
            seen.update(texts)
            drawn.append(history)

    draw()
    return random.Random(0).sample(drawn, PROJECTS // 2)  # Hypothesis draws the simplest first


HISTORIES = draw_histories()


@pytest.mark.parametrize("number", range(len(HISTORIES)), ids="{:03}".format)
def test_a_project_and_an_edit(lab, scheduler, number):
    project, edited = HISTORIES[number]
    print(project, edited, sep="\n")  # shown if it fails
    first = agrees_with_pytest(lab, project)
    if number % 3 == 0:
        quick_kills_are_exact(lab, first)
    matches_pytest(lab, report := cache_changes_nothing(lab, edited))
    way = {0: "jobs", 1: "shards", 2: scheduler}.get(number % 15)
    if way and not (way == scheduler and edited.variables()):  # a worker has its own variables
        division_changes_nothing(lab, report, way)
