"""Correct in another way: it counts openings and closings, and words its error differently."""

from collections import Counter

Interval = tuple[int, int]


def merge(intervals: list[Interval]) -> list[Interval]:
    if not all(start < end for start, end in intervals):
        raise ValueError("every start must come before its end")
    change = Counter(start for start, _ in intervals)
    change.subtract(end for _, end in intervals)
    depth, edges = 0, []
    for point in sorted(change):
        if (depth == 0) != (depth + change[point] == 0):
            edges.append(point)
        depth += change[point]
    return list(zip(edges[::2], edges[1::2], strict=True))


def covers(intervals: list[Interval], point: int) -> bool:
    return length([*intervals, (point, point + 1)]) == length(intervals)


def length(intervals: list[Interval]) -> int:
    return sum(end - start for start, end in merge(intervals))
