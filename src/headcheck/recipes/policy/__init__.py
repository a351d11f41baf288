"""The linear policy head: fit it, apply it, and check a scorer in another language against the oracle."""
