from shop.basket import Basket


def test_total():
    assert Basket([1, 2]).total == 3
