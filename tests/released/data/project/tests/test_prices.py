import prices
import pytest


def test_shipping():
    assert [prices.shipping(total) for total in (10, 50)] == [5, 0]


def test_negative_total():
    with pytest.raises(ValueError):
        prices.shipping(-1)


def test_tax_is_positive():
    assert prices.tax(8) > 0


def test_cheapest():
    assert prices.cheapest(1, 2) == prices.cheapest(2, 1) == 1
