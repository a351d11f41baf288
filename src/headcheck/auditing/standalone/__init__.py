"""What reproduction scripts are cut from, beside the checks' own code: it loads, runs and measures.

A measurement takes a model, a `Call` and literals, and returns what it got and what it expected.
"""
