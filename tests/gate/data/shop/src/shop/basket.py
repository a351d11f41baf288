class Basket:
    def __init__(self, prices):
        self.prices = prices

    @property
    def total(self):
        return sum(self.prices)
