import shop


def test_nothing_raises(tmp_path):
    shop.tax(8)
    shop.stamp()
    shop.receipt(tmp_path / "receipt.txt", 3)
    basket = shop.Basket(["tea", "jam"])
    basket.add("rye")
    list(basket.rest())


def test_postage():
    assert shop.postage(300) == 300
