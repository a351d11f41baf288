FREE_FROM = 50


def shipping(total):
    if total < 0:
        raise ValueError("a total cannot be negative")
    return 0 if total >= FREE_FROM else 5


def tax(total):
    return total / 4


def refund(total):
    return -total
