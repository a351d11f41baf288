import math


def softmax(scores):
    top = max(scores)
    weights = [math.exp(score - top) for score in scores]
    return [weight / sum(weights) for weight in weights]


def rms_norm(row):
    size = math.sqrt(sum(x * x for x in row) / len(row))
    return [x / size for x in row]


def attend(query, keys, values):
    scale = math.sqrt(len(query))
    weights = softmax([sum(q * k for q, k in zip(query, key, strict=True)) / scale for key in keys])
    return sum(weight * value for weight, value in zip(weights, values, strict=True))
