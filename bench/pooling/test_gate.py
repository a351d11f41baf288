"""The gate alone, on one case for each target: `pytest bench/pooling/test_gate.py -q -s`.

With `-m full`, the evidence that it can be trusted: it fails a slowed pool, and passes ours ten times over.
"""

import pytest

from .contenders import contenders
from .gate import judge, targets
from .grid import GATE
from .measuring import Trial


def run_gate(case, change=lambda pool: pool):
    found = contenders(case, "cpu")
    figures, missed = judge(Trial(case, "cpu", found | {"fast": change(found["fast"])}))
    ratios = [
        f"{figures[ours]['seconds'] / figures[other]['seconds']:.3f} of {other} (at most {most:.3g})"
        for _, ours, other, most in targets(case, figures)
    ]
    print(f"\n{'MISSED' if missed else 'held':<7}{case}: {'; '.join(ratios)}", end=" ")
    return missed


@pytest.mark.parametrize("case", GATE, ids=str)
def test_gate(case):
    assert run_gate(case) == {}


@pytest.mark.full
@pytest.mark.parametrize("run", range(1, 11))
def test_gate_holds_on_the_unchanged_pool(run):
    assert [text for case in GATE for text in run_gate(case).values()] == []


def reading_half_again(pool):
    return lambda h, mask: (pool(h[::2], mask[::2]), pool(h, mask))[1]


def running_five_times(pool):
    return lambda h, mask: [pool(h, mask) for _ in range(5)][-1]


@pytest.mark.full
@pytest.mark.parametrize("case", GATE, ids=str)
def test_gate_fails_a_slowed_pool(case):
    if case.is_large:
        assert "near a bare read" in run_gate(case, reading_half_again)
    else:
        assert "near the fastest correct peer" in run_gate(case, running_five_times)


def test_a_wrong_pool_is_not_timed():
    case = GATE[-2]
    with pytest.raises(AssertionError, match="differs from the oracle"):
        Trial(case, "cpu", {"fast": contenders(case, "cpu")["bmm"]})
