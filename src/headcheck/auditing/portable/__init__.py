"""The code that loads, runs and measures a model, which reproduction scripts copy word for word.

So that a script stands alone, these modules import nothing of headcheck but each other, and no two of them
define the same name. A measurement takes a model, a `Call` and literals, and returns what it got and what
it expected.
"""
