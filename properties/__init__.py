"""Hypothesis strategies, and the properties of each contract."""
