import numpy as np


def mean_pool(hidden, mask):
    return (hidden * mask[:, :, None]).sum(axis=1) / np.sum(mask, axis=1, keepdims=True)
