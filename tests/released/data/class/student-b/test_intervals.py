"""Your tests. headcheck runs them on correct and on faulty implementations."""

import intervals


def test_length_of_one_interval():
    assert intervals.length([(2, 5)]) == 3
