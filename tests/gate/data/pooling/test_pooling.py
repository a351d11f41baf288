import numpy as np
from pooling import mean_pool


def test_rows_without_padding():
    hidden = np.arange(24.0).reshape(2, 3, 4)
    np.testing.assert_allclose(mean_pool(hidden, np.ones((2, 3))), hidden.mean(axis=1))
