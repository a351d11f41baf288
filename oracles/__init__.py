"""The mathematics of each contract in plain float64 NumPy."""
