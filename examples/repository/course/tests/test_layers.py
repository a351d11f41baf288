import pytest

from .adapters import run_attend, run_rms_norm, run_softmax


@pytest.mark.parametrize("shift", [0, 1000])
def test_softmax(shift):
    """Adding a number to every score changes nothing."""
    assert run_softmax([shift, shift + 1.0]) == pytest.approx([0.268941, 0.731059], abs=1e-6)


def test_rms_norm():
    assert run_rms_norm([2.0, 2.0]) == pytest.approx([1, 1])


def test_attend(snapshot):
    assert run_attend([1.0, 0.0], [[1.0, 0.0], [0.0, 1.0]], [10.0, 20.0]) == pytest.approx(snapshot)


@pytest.mark.slow
def test_softmax_of_many_scores():
    assert sum(run_softmax([0.0] * 30_000)) == pytest.approx(1)
