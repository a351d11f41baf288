import pytest
from shop import prices


def test_shipping():
    assert [prices.shipping(total) for total in (10, 50)] == [5, 0]


def test_negative_total():
    with pytest.raises(ValueError):
        prices.shipping(-1)


def test_tax_is_positive():
    assert prices.tax(8) > 0
