import time

RATE = 0.25


def tax(total):
    return total * RATE


def postage(weight):
    if weight > 2000:
        raise ValueError("too heavy to post")
    return weight


class Basket:
    def __init__(self, items):
        self._items = items

    def add(self, item):
        self._items.append(item)

    def rest(self):
        yield from self._items[1:]


def receipt(path, count):
    path.write_text(str(-count))


def stamp():
    return -time.time()


def never_called(number):
    return -number
