"""Importing this builds Hypothesis's Unicode tables, which no run should have to wait for."""

from hypothesis import strategies

strategies.text().validate()
