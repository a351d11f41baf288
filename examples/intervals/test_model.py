"""The model suite: it checks students' implementations, and finds the witnesses of surviving mutants."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import intervals

spans = st.lists(st.tuples(st.integers(-8, 8), st.integers(1, 6)).map(lambda s: (s[0], s[0] + s[1])))


def points(found):
    return {point for start, end in found for point in range(start, end)}


@given(spans)
@example([(2, 3), (0, 2)])
@example([(0, 5), (1, 2)])
def test_merge(found):
    """`merge` gives the fewest intervals that hold the same points, in order, and leaves its input alone."""
    held, before = points(found), list(found)
    starts = sorted(point for point in held if point - 1 not in held)
    ends = sorted(point + 1 for point in held if point + 1 not in held)
    assert intervals.merge(found) == list(zip(starts, ends, strict=True))
    assert found == before


@given(spans, st.integers(-9, 15))
@example([(0, 1)], 0)
@example([(0, 1)], 1)
def test_covers(found, point):
    """An interval holds its start and not its end."""
    assert intervals.covers(found, point) == (point in points(found))


@given(spans)
@example([(0, 2), (1, 3)])
def test_length(found):
    """`length` counts each integer once."""
    assert intervals.length(found) == len(points(found))


@pytest.mark.parametrize("bad", [(1, 1), (2, 1)])
def test_refusals(bad):
    """Each function refuses an interval with start >= end."""
    for call in (intervals.merge, intervals.length, lambda found: intervals.covers(found, 0)):
        with pytest.raises(ValueError):
            call([(0, 1), bad])
